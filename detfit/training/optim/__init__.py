"""From losses to updated weights."""
