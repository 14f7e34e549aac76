"""The Lightning module, what follows each of its steps, and the fit that joins them."""
