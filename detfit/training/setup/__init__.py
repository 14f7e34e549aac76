"""What is decided and checked once, before the first step."""
