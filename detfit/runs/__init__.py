"""A run on disk: its folder, its checkpoints and their migrations, and its records."""
