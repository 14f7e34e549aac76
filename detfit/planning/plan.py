"""Giving a value to each key that is `auto`. The result is an ordinary config, which a resume never plans again."""

import json
import math
import textwrap
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from detfit.config.auto import AUTO, with_values
from detfit.config.checking import check, flatten
from detfit.config.schema import Config
from detfit.datasets.dataset import Dataset
from detfit.planning.detectors import whole_detector
from detfit.planning.rules import Choice, Rule
from detfit.planning.sizes import Preset, WholeDetector, preset_for, shipped
from detfit.planning.statistics import Statistics
from detfit.structures.geometry import PAD_MULTIPLE, Resize
from detfit.tables import table

_SMALLEST_DEFAULT_SIZE = 128
_SHARE_FOR_A_TRAINED_START = 0.5  # of a size's budget
_MOST_GROWTH_OF_A_DETECTOR = 2  # of the image size that it was trained at


class Plan(NamedTuple):
    config: Config
    choices: list[Choice]  # each with only the keys that were left to it
    network: dict[str, Any] | None = None  # a hub model's description

    @property
    def values(self) -> dict[str, Any]:
        return {key: value for choice in self.choices for key, value in choice.values.items()}

    def table(self) -> str:
        rows = [(_wrapped(map(_as_override, values.items()), 66), _wrapped([why], 48)) for values, why in self.choices]
        return textwrap.indent(table(rows, "left"), "  ")

    def __str__(self) -> str:
        return f"The plan. Type any of these keys to change it:\n{self.table()}"


def make_plan(
    config: Config,
    auto_keys: Collection[str],
    rules: Iterable[Rule],
    dataset: Dataset,
    default: Resize,
    on_gpu: bool,
    earlier: Mapping[str, Any] | None = None,
    network: dict[str, Any] | None = None,
    sizes: str = "sizes.yaml",
) -> Plan:
    """`default` is the model's own rule and size. `earlier` is the config of a run that this one goes on from.

    Nothing here may depend on the number or the speed of the devices.
    """
    values = config.model_dump(mode="json")
    settings = flatten(values) | dict.fromkeys(auto_keys, AUTO)
    choices: list[Choice] = []

    def take(choice: Choice) -> None:
        left = {key: value for key, value in choice.values.items() if settings.get(key) == AUTO}
        settings.update(left)
        if left and choice.reason:
            choices.append(choice._replace(values=left))

    kind = "GPU" if on_gpu else "CPU"
    take(Choice({"size": default_size(on_gpu)}, f"the default on a {kind}" if follows_size(auto_keys) else ""))
    for key, value in dataset.scaling.settings.items():
        take(Choice({key: value}, "from the training images' pixels" if value else ""))
    preset, statistics = preset_for(settings["size"], sizes), Statistics.of(dataset)
    if whole := whole_detector(config, auto_keys, default, network):
        preset = _for_detector(preset, whole)
    if earlier:
        preset = _shortened(preset)
        scale = {"image_size": earlier["image_size"]}
        if earlier["tiles"]["size"]:  # otherwise the new images may still need them
            scale["tiles.size"] = earlier["tiles"]["size"]
        take(Choice(scale, "as in the run that this one goes on from, at half the usual length"))
    if settings["image_size"] is None:
        settings["image_size"] = _default_image_size(default, dataset)
    for rule in rules:
        take(rule(settings, statistics, preset))
    start = {"val.at_start": bool(whole or config.init_from), "init_classes": [], "data.class_ids": []}
    take(Choice(start | shipped("recipes.yaml")["defaults"], ""))
    planned = {key: settings[key] for key in (*auto_keys, "image_size")}
    return Plan(check(with_values(values, planned)), choices, network)


def default_size(on_gpu: bool) -> str:
    return "medium" if on_gpu else "small"


def _for_detector(preset: Preset, whole: WholeDetector) -> Preset:
    own = whole.resize.size
    most = max(own, min(preset.image_sizes[1], _MOST_GROWTH_OF_A_DETECTOR * own))
    return preset._replace(whole=whole, image_sizes=(own, most))


def _shortened(preset: Preset) -> Preset:
    least, most = (math.ceil(_SHARE_FOR_A_TRAINED_START * epochs) for epochs in preset.epochs)
    return preset._replace(samples=round(_SHARE_FOR_A_TRAINED_START * preset.samples), epochs=(least, most))


def follows_size(auto_keys: Collection[str]) -> bool:
    from_the_data = {"tiles.size", "augment.flip", "augment.flip_pairs", "data.bands", "data.pixel_range"}
    from_the_start = {"val.at_start", "init_classes", "data.class_ids", "model.queries"}
    return bool(set(auto_keys) - {"size", *from_the_data, *from_the_start})


def _default_image_size(default: Resize, dataset: Dataset) -> int:
    """The model's own, but where that would only enlarge every image, the largest side there is."""
    if default.rule != "longest":
        return default.size
    largest = PAD_MULTIPLE * math.ceil(dataset.splits["train"].images.sizes.max() / PAD_MULTIPLE)
    return min(default.size, max(largest, _SMALLEST_DEFAULT_SIZE))


def _as_override(setting: tuple[str, Any]) -> str:
    key, value = setting
    return f"{key}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'), ensure_ascii=False)}"


def _wrapped(words: Iterable[str], width: int) -> str:
    return textwrap.fill(" ".join(words), width, break_long_words=False, break_on_hyphens=False)
