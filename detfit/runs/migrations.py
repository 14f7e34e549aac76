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
    "data.bands": None,
    "data.pixel_range": None,
    "model.anchor_ratios": [0.5, 1.0, 2.0],
    "batch_norm": "frozen",
    "augment.mosaic": 0.0,
    "augment.vflip": 0.0,
    "augment.quarter_turns": False,
    "augment.rotation": 0.0,
    "augment.blur": 0.0,
    "augment.transforms": [],
    "optim.schedule": "cosine",
    "optim.milestones": [0.67, 0.89],
    "val.every_steps": None,
    "val.loss": False,
    "val.metrics": {},
    "trainer.fast_dev_run": 0,
    "trainer.limit_train_batches": None,
    "trainer.limit_val_batches": None,
    "trainer.overfit_batches": 0,
    "trainer.max_time": None,
    "trainer.profiler": None,
    "trainer.detect_anomaly": False,
    "save.mirror": None,
    "guards.restarts": 0,
    "guards.outage_seconds": 300,
    "data.group_by": "name",
    "data.leaked_images": "keep",
    "data.undeclared_classes": "background",
}
"""Each config key or section that is newer than format 1, with the value that keeps an older run's behaviour."""


def migrate_config(stored: dict[str, Any]) -> dict[str, Any]:
    """The schema says what is missing, so a key of one kind of model is added to that kind alone."""
    while added := {key: ADDED_KEYS[key] for key in missing_keys(stored) if key in ADDED_KEYS}:
        stored = nest(flatten(stored) | added)
    return stored
