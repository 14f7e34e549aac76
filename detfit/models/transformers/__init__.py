"""DETR, D-FINE and RF-DETR from the transformers library, which is an extra."""
