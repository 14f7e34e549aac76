"""The Lightning module, and what surrounds it in a run."""
