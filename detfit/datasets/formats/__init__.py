"""One reader for each annotation format. Each turns files into a `RawSplit`."""
