"""From an index to batches: the step plan, samples, transforms."""
