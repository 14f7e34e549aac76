"""COCO's AP with its interval, and the mistakes behind it."""
