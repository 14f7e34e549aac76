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
from detfit.planning.rules import Choice, Rule
from detfit.planning.sizes import preset_for
from detfit.planning.statistics import Statistics
from detfit.structures.geometry import PAD_MULTIPLE, Resize
from detfit.tables import table

_SMALLEST_DEFAULT_SIZE = 128
_ANCHOR_KEYS = ("model.anchor_scale", "model.anchor_ratios")


class Plan(NamedTuple):
    config: Config
    choices: list[Choice]  # each with only the keys that were left to it

    @property
    def values(self) -> dict[str, Any]:
        return {key: value for choice in self.choices for key, value in choice.values.items()}

    def __str__(self) -> str:
        rows = [(_wrapped(map(_as_override, values.items()), 66), _wrapped([why], 48)) for values, why in self.choices]
        return f"The plan. Type any of these keys to change it:\n{textwrap.indent(table(rows, 'left'), '  ')}"


def make_plan(
    config: Config,
    auto_keys: Collection[str],
    rules: Iterable[Rule],
    dataset: Dataset,
    default: Resize,
    on_gpu: bool,
    earlier: Mapping[str, Any] | None = None,
) -> Plan:
    """`default` is the model's own rule and size. `earlier` is the config of the run whose weights this starts from.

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

    kind, size = ("GPU", "medium") if on_gpu else ("CPU", "small")
    take(Choice({"size": size}, f"the default on a {kind}" if follows_size(auto_keys) else ""))
    for key, value in dataset.scaling.settings.items():
        take(Choice({key: value}, "from the training images' pixels" if value else ""))
    preset, statistics = preset_for(settings["size"]), Statistics.of(dataset)
    if earlier and earlier["model"].get("kind") == settings.get("model.kind"):
        network = {key: value for key, value in flatten(earlier).items() if key in (*preset.network, *_ANCHOR_KEYS)}
        take(Choice(network, "as in the run that init_from names, so that its weights fit"))
    if settings["image_size"] is None:
        settings["image_size"] = _default_size(default, dataset)
    for rule in rules:
        take(rule(settings, statistics, preset))
    return Plan(check(with_values(values, {key: settings[key] for key in (*auto_keys, "image_size")})), choices)


def follows_size(auto_keys: Collection[str]) -> bool:
    from_the_data = {"tiles.size", "augment.flip", "augment.flip_pairs", "data.bands", "data.pixel_range"}
    return bool(set(auto_keys) - {"size", *from_the_data})


def _default_size(default: Resize, dataset: Dataset) -> int:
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
