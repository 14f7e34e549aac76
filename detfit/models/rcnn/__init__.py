"""Faster R-CNN and Mask R-CNN from torchvision's layers, with per-image losses and float32 geometry."""
