"""A box, a class and perhaps a mask for each object, scored as COCO does."""
