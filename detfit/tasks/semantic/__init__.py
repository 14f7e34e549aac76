"""A class for every pixel, scored by mean IoU. In truth and predictions, each class of an image is one mask."""
