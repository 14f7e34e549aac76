"""Giving a request another network: the detector that its `size` starts from, or that of an earlier run."""

from collections.abc import Collection
from dataclasses import replace
from functools import cache
from typing import Any

from detfit.config.auto import AUTO, STAND_INS, auto_keys, with_values
from detfit.config.compose import Request, compose
from detfit.config.environment import with_interpolations

SECTIONS = ("model", "backbone")
FREEZING = ("backbone.freeze", "backbone.unfreeze_at")


def experiment_for(task: str) -> str:
    return "coco_seg" if task == "instances" else task


def values_of(request: Request) -> dict[str, Any]:
    """Its config as nested dicts, with `auto` where that was asked for."""
    return with_values(request.config.model_dump(mode="json"), dict.fromkeys(request.auto_keys, AUTO))


def network_settings(values: dict[str, Any]) -> dict[str, Any]:
    return {f"{section}.{name}": value for section in SECTIONS for name, value in values[section].items()}


def leaves_network_open(request: Request) -> bool:
    """Whether it leaves its network to the plan, as the task's own experiment does."""
    usual = _usual(request.config.task)
    planned = network_settings(values_of(usual)).keys() & usual.auto_keys
    return type(request.config.model) is type(usual.config.model) and bool(planned & request.auto_keys)


def typed_network_keys(request: Request) -> set[str]:
    """A typed backbone stands for all of its keys."""
    settings = network_settings(values_of(request))
    typed = {".".join(key.split(".")[:2]) for key in request.typed_keys}
    return {key for key in settings if key in typed or ("backbone" in typed and key.startswith("backbone."))}


def chosen_network_keys(request: Request) -> set[str]:
    """Of a network that is left open, the keys that the user has set: typed, or in an experiment of their own."""
    usual = network_settings(values_of(_usual(request.config.task)))
    changed = {key for key, value in network_settings(values_of(request)).items() if usual.get(key) != value}
    return typed_network_keys(request) | changed


def chooses_backbone(keys: Collection[str]) -> bool:
    return any(key.startswith("backbone.") and key not in FREEZING for key in keys)


def with_network(request: Request, source: dict[str, Any], kept: Collection[str]) -> Request:
    """With the model and the backbone of the config `source`, but for the request's own values of the `kept` keys."""
    values = values_of(request)
    own = {key: value for key, value in network_settings(values).items() if key in kept}
    values |= with_values({section: source[section] for section in SECTIONS}, own)
    if "loss_group_size" not in request.typed_keys:
        values["loss_group_size"] = values["loss_group_size"] or source["loss_group_size"]
    return with_settings(request, values)


def with_settings(request: Request, values: dict[str, Any]) -> Request:
    """`values` are as from `values_of`."""
    auto = auto_keys(values)
    stand_ins = {key: STAND_INS[key] for key in auto}
    config = with_interpolations(with_values(values, stand_ins), request.config.interpolations)
    return replace(request, config=config, auto_keys=auto)


@cache
def _usual(task: str) -> Request:
    return compose([], experiment=experiment_for(task))
