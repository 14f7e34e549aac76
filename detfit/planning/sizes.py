"""The networks and budgets of configs/sizes.yaml, and the publishers' recipes of configs/recipes.yaml."""

from collections.abc import Sequence
from importlib import resources
from typing import Any, NamedTuple

import yaml

from detfit.structures.geometry import Resize


class Recipe(NamedTuple):
    publisher: str | None
    lr: float
    batch_size: int
    settings: dict[str, Any]


class WholeDetector(NamedTuple):
    """What the rules know of a model whose heads are trained too."""

    recipe: Recipe
    resize: Resize  # its own
    queries: int | None = None
    query_stride: int | None = None  # in pixels, of the places from which it picks its queries, if it does


class Preset(NamedTuple):
    network: dict[str, Any]
    optimiser: dict[str, Any]
    lr: float
    backbone_lr_scale: float
    batch_size: int
    image_sizes: tuple[int, int]
    windows: tuple[int, int]
    small_object: int
    samples: int
    epochs: tuple[int, int]
    validations: int
    regions: int = 0
    copy_paste: float = 0.0
    detectors: Sequence[dict[str, Any]] = ()
    whole: WholeDetector | None = None  # of this run


def preset_for(size: str, file: str = "sizes.yaml") -> Preset:
    return Preset(**shipped(file)[size])


def shipped(file: str) -> Any:
    return yaml.safe_load(resources.files("detfit.configs").joinpath(file).read_bytes())
