"""Proves the guarantees on the user's own devices. The tests compare runs with the same code."""
