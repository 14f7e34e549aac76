"""Formats -> index -> samples -> step plan -> batches."""
