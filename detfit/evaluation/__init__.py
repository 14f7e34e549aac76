"""Predictions -> COCO rows -> metrics. Pure functions."""
