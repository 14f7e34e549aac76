"""Writing a dataset in a format that other tools read, for `convert` and for the pre-labels of `predict`."""
