"""What a run writes and shows as it goes."""
