"""What each command does. Those with ranks go through `runner.run_job`."""
