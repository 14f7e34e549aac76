"""Bringing what an earlier release stored up to date."""

from typing import Any

from detfit.config.checking import flatten, missing_keys, nest

ADDED_KEYS: dict[str, Any] = {
    "compile": False,
    "size_buckets": None,
    "baseline": None,
    "to": None,
    "pictures": True,
    "size": "small",
    "tiles": {"size": None, "overlap": 0.25, "whole_image": 0.1},
    "data.balance": 0.0,
    "model.anchor_ratios": [0.5, 1.0, 2.0],
}
"""Each config key or section that is newer than format 1, with the value that keeps an older run's behaviour."""


def migrate_config(stored: dict[str, Any]) -> dict[str, Any]:
    """The schema says what is missing, so a key of one kind of model is added to that kind alone."""
    while added := {key: ADDED_KEYS[key] for key in missing_keys(stored) if key in ADDED_KEYS}:
        stored = nest(flatten(stored) | added)
    return stored
