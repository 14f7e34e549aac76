"""What a run learns. Each folder is one task, with a `Task` in `task.py` and a `Merger` in `predictions.py`."""
