"""Which images train and which validate: lists, the holdout with its groups, and copies across splits."""
