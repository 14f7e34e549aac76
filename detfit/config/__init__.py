"""Hydra composes the config, pydantic checks it."""
