"""From files to an index: formats, repairs, splits and writers. Nothing here imports torch."""
