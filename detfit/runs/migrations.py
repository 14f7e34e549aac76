"""Bringing what an earlier release stored up to date."""

from typing import Any

from detfit.config.checking import flatten, missing_keys, nest

# The repairs and refusals that came with data.ignore_problems. Without them, a stored run reads its data as it did.
_LATER_PROBLEMS = [
    "angle_column", "background_shape", "centres_or_corners", "class_masks", "conflicting_records", "corners_or_sides",
    "count_without_names", "duplicate_annotation", "four_corners", "garbled_name", "guessed_class", "inner_part",
    "keypoints_or_polygon", "lost_objects", "mask_background", "mostly_clipped", "mostly_crowd", "mostly_tiny",
    "negative_extent", "no_training_split", "numbered_classes", "other_class_list", "palette_255", "respelled_class",
    "separate_regions", "several_annotations", "several_images", "several_labels", "shared_image", "sided_classes",
    "smoothed_mask", "split_by_folder", "unlabelled_images", "unlabelled_split", "unmatched_images", "unopened_task",
    "unused_labels", "val_is_train", "wrong_scaling",
]  # fmt: skip

ADDED_KEYS: dict[str, Any] = {
    "task": "instances",
    "compile": False,
    "size_buckets": None,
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
    "data.repair": [],
    "data.ignore_problems": _LATER_PROBLEMS,
    "data.class_field": None,
    "data.class_ids": [],
    "init_classes": [],
    "val.at_start": False,
    "model.queries": None,
    "data.ignore_index": "auto",
    "data.folds": None,
    "model.max_detections": None,
    "data.fold": None,
    "model.box_voting": False,
}
"""Each config key or section that is newer than format 1, with the value that keeps an older run's behaviour."""

# Format 1 stored the keys of every command with a run.
_REMOVED_KEYS = (
    "checkpoint", "split", "annotations", "predictions", "baseline", "source", "threshold", "output", "to", "pictures",
)  # fmt: skip


def migrate_config(stored: dict[str, Any]) -> dict[str, Any]:
    """The schema says what is missing, so a key of one kind of model is added to that kind alone."""
    stored = {key: value for key, value in stored.items() if key not in _REMOVED_KEYS}
    while added := {key: ADDED_KEYS[key] for key in missing_keys(stored) if key in ADDED_KEYS}:
        stored = nest(flatten(stored) | added)
    return stored
