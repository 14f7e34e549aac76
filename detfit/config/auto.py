"""The keys that may be `auto`, which leaves them to be worked out from the dataset when a run starts."""

from typing import Any

from detfit.config.checking import flatten, nest

AUTO = "auto"

# Until it is planned, such a key holds any valid value, so that the rest of the config can be checked at once.
STAND_INS: dict[str, Any] = {
    "size": "small",
    "epochs": 1,
    "batch_size": 1,
    "image_size": None,
    "init_classes": [],
    "tiles.size": None,
    "data.balance": 0,
    "data.class_ids": [],
    "data.bands": None,
    "data.pixel_range": None,
    "val.every_epochs": 1,
    "val.at_start": False,
    "ema.decay": None,
    "backbone.name": AUTO,
    "backbone.freeze": 0,
    "model.masks": True,
    "model.channels": 1,
    "model.norm": "group",
    "model.fpn_channels": 1,
    "model.anchor_scale": 1,
    "model.anchor_ratios": [1, 1, 1],
    "model.anchor_positive_iou": 1,
    "model.proposals": 1,
    "model.test_proposals": 1,
    "model.rois_per_image": 4,
    "model.roi_samples": 1,
    "model.box_layers": [1],
    "model.mask_channels": 1,
    "model.mask_convs": 1,
    "model.mask_rois_per_image": 1,
    "model.queries": None,
    "augment.flip": 0.5,
    "augment.flip_pairs": [],
    "augment.scale": [1, 1],
    "augment.crop": None,
    "augment.crop_at_object": 0,
    "augment.copy_paste": 0,
    "optim.name": "adamw",
    "optim.lr": 1,
    "optim.backbone_lr_scale": 1,
    "optim.layer_decay": 1,
    "optim.weight_decay": 0,
    "optim.warmup_steps": 0,
    "optim.clip_norm": None,
}


def auto_keys(values: dict[str, Any]) -> frozenset[str]:
    """The arguments of a user's own class are never planned, whatever they are called."""
    flat = flatten(values)
    own = tuple(f"{section}." for section in ("model", "backbone") if f"{section}._target_" in flat)
    if "optim._target_" in flat:
        own += ("optim.name",)
    planned = [key for key in STAND_INS if not key.startswith(own) or key in ("model.masks", "backbone.freeze")]
    return frozenset(key for key in planned if flat.get(key) == AUTO)


def with_values(values: dict[str, Any], changed: dict[str, Any]) -> dict[str, Any]:
    """`changed` has dotted keys, none of them more than one section deep."""
    sections = nest(changed).items()
    return values | {name: values[name] | new if isinstance(new, dict) else new for name, new in sections}
