"""Combining a request with the config that a checkpoint stores."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from detfit.config.checking import check, flatten, nest
from detfit.config.compose import TYPED_OUT, Request
from detfit.config.environment import resolve_again, stored_interpolations, with_interpolations
from detfit.config.fields import Kind
from detfit.config.schema import Config
from detfit.config.secrets import hide_secrets
from detfit.config.targets import add_to_import_path, targets_in
from detfit.errors import UserError
from detfit.messages import command_line, listing, logger

# The sections whose `_target_`s a command can import.
_MODEL_SECTIONS = ("model", "backbone")
_SCORING_SECTIONS = (*_MODEL_SECTIONS, "data", "val")
_SECTIONS_RUN = {"train": tuple(Config.model_fields), "eval": _SCORING_SECTIONS, "compare": _SCORING_SECTIONS}


class Change(NamedTuple):
    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.key}: {self.old} -> {self.new}"


def inherit(request: Request, stored: dict[str, Any], stored_typed_keys: Sequence[str], command: str) -> Config:
    """The stored config, overlaid with the placement keys and with whatever the request asks for.

    A key is asked for when the command names it, its group or an experiment, unless an earlier command named it more
    narrowly: `+experiment=coco_seg resume=DIR` keeps the `epochs=30` that the run was started with. Repeating the run's
    own experiment or option asks for no part of the recipe, because its defaults may have changed since. Nor does
    `auto`: the run has worked that key out.
    """
    requested, kept, old = flatten(request.config.model_dump(mode="json")), flatten(stored), check(stored)
    repeated = [group for group, option in request.options.items() if _was_chosen(group, option, stored_typed_keys)]
    took_network = kept.get("init_from") or (old.model.brings_backbone and not request.config.model.brings_backbone)
    merged: dict[str, Any] = {}
    interpolations: dict[str, str] = {}
    ignored = []
    for key in kept | requested:
        least = max(0, _narrowness(key, stored_typed_keys))
        typed = [key if f"{other}.".startswith(f"{key}.") else other for other in request.typed_keys]
        asked = _narrowness(key, typed) >= least or request.config.kind_of(key) is Kind.PLACEMENT
        asked &= key not in request.auto_keys and not (took_network and _is_left_to_the_plan(key, request))
        in_recipe = old.kind_of(key) is Kind.RECIPE or key.startswith(("model.", "backbone."))
        if asked and in_recipe and _narrowness(key, [k for k in typed if k not in repeated]) < least:
            asked = False
            if requested.get(key) not in (None, kept.get(key)):
                ignored.append(key)
        origin = requested if asked else kept
        if key in origin:
            merged[key] = origin[key]
        if asked:
            typed_ones = request.config.interpolations.items()
            interpolations |= {inner: text for inner, text in typed_ones if f"{inner}.".startswith(f"{key}.")}
    if ignored:
        logger.warning(f"The run keeps its stored recipe. A new run would differ in {listing(ignored)}.")

    merged["image_size"] = merged["image_size"] or kept["image_size"]  # null meant "work it out", and the run has
    # The stored folder of user code joins the import path only on the user's word.
    trusted = request.config.trust_code
    merged["config_dir"] = request.config.config_dir or (kept.get("config_dir") if trusted else None)
    values = nest({"callbacks": {}, "val.metrics": {}} | merged)
    run = {section: values[section] for section in _SECTIONS_RUN.get(command, _MODEL_SECTIONS)}
    require_trusted_code(targets_in(run, given=False) - targets_in(request.config.plain()), request, command)
    add_to_import_path(merged["config_dir"])
    unresolved = stored_interpolations(values)
    values |= resolve_again(run, unresolved, trusted)
    return with_interpolations(values, interpolations | unresolved)


def require_trusted_code(targets: Collection[str], request: Request, command: str) -> None:
    """`targets` are those that a checkpoint names."""
    if targets and not request.config.trust_code:
        folder = ["--config-dir", request.config.config_dir] if request.config.config_dir else []
        raise UserError(
            f"The checkpoint asks to import and run {listing(sorted(targets))}. If you trust whoever made it, run:\n"
            f"  {command_line(command, *folder, *request.overrides, 'trust_code=true')}"
        )


def typed_so_far(request: Request, stored_typed_keys: Sequence[str]) -> list[str]:
    """What a checkpoint remembers of a run's commands: each typed key, and each group's first option as `optim=sgd`."""
    options = [f"{group}={option}" for group, option in request.options.items() if group not in stored_typed_keys]
    return list(dict.fromkeys([*stored_typed_keys, *request.typed_keys, *options]))


def changes(stored: dict[str, Any], config: Config, kind: Kind) -> list[Change]:
    """In the stored form, without secrets. Format 1 holds the values of interpolations, which is no change."""
    old, new = flatten(hide_secrets(stored, {})), flatten(config.plain())
    old_values, new_values = flatten(stored), flatten(config.model_dump(mode="json"))
    keys = [key for key in old | new if old.get(key) != new.get(key) and old_values.get(key) != new_values.get(key)]
    return [Change(key, old.get(key), new.get(key)) for key in keys if config.kind_of(key) is kind]


def _is_left_to_the_plan(key: str, request: Request) -> bool:
    """A network that is `auto` stands for the one that the run took from its `size` or from `init_from`."""
    is_of_network = key.startswith(("model.", "backbone.")) or key == "loss_group_size"
    return is_of_network and "backbone.name" in request.auto_keys and key not in request.typed_keys


def _was_chosen(group: str, option: str, typed_keys: Sequence[str]) -> bool:
    """The oldest checkpoints say that a group was typed, but not with which option."""
    options = [key.partition("=")[2] for key in typed_keys if key.startswith(f"{group}=")]
    return option != TYPED_OUT and group in typed_keys and options in ([], [option])


def _narrowness(key: str, typed_keys: Sequence[str]) -> int:
    """The length of the longest typed name that covers `key`: 0 for an experiment, -1 for none."""
    covering = [len(typed) for typed in typed_keys if f"{key}.".startswith(f"{typed}.")]
    return max(covering, default=0 if "experiment" in typed_keys else -1)
