"""Objects in COCO's form."""

from typing import Any

Row = dict[str, Any]
"""A COCO annotation or result. Until it is written out, its ids are an image's position and a class's label."""
