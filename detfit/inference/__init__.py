"""From images to detections, for validation, `eval`, `predict` and `detfit.load`."""
