"""The networks and budgets of configs/sizes.yaml."""

from importlib import resources
from typing import Any, NamedTuple

import yaml


class Preset(NamedTuple):
    network: dict[str, Any]
    optimiser: dict[str, Any]
    lr: float
    backbone_lr_scale: float
    batch_size: int
    image_sizes: tuple[int, int]
    windows: tuple[int, int]
    small_object: int
    regions: int
    samples: int
    epochs: tuple[int, int]
    validations: int


def preset_for(size: str) -> Preset:
    return Preset(**yaml.safe_load(resources.files("detfit.configs").joinpath("sizes.yaml").read_bytes())[size])
