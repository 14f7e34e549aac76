"""The `Detector` interface, backbones, and one adapter for each family of models."""
