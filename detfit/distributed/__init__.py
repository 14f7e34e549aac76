"""Launching ranks, everything they say to each other, and watching that they go on."""
