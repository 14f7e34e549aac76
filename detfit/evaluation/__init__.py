"""Predictions -> COCO rows -> figures. Pure functions."""
