"""Combining a request with the config that a checkpoint stores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from detfit.config.checking import check, flatten
from detfit.config.compose import Request
from detfit.config.schema import Config, Kind
from detfit.config.targets import targets_in
from detfit.errors import UserError
from detfit.messages import command_line, listing


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.key}: {self.old} -> {self.new}"


def inherit(request: Request, stored: Mapping[str, Any], stored_typed_keys: Sequence[str], command: str) -> Config:
    """The stored config, overlaid with the placement keys and with whatever the request asks for.

    A key is asked for when the command names it, its group or an experiment, unless the run's first command named it
    more narrowly: `+experiment=coco_seg resume=DIR` keeps the `epochs=30` that the run was started with.
    """
    requested, kept = flatten(request.config.plain()), flatten(stored)
    merged: dict[str, Any] = {}
    for key in kept | requested:
        now, then = _narrowness(key, request.typed_keys), _narrowness(key, stored_typed_keys)
        asked = now >= max(then, 0)
        origin = requested if asked or request.config.kind_of(key) is Kind.PLACEMENT else kept
        if key in origin and origin[key] != {}:
            merged[key] = origin[key]

    merged["image_size"] = merged["image_size"] or kept["image_size"]  # null meant "work it out", and the run has
    # The stored folder of user code joins the import path only on the user's word.
    trusted = request.config.trust_code
    merged["config_dir"] = request.config.config_dir or (kept.get("config_dir") if trusted else None)
    values: dict[str, Any] = {"callbacks": {}} | _nest(merged)
    foreign = targets_in(values) - targets_in(request.config.plain())
    if foreign and not trusted:
        folder = ["--config-dir", request.config.config_dir] if request.config.config_dir else []
        raise UserError(
            f"The checkpoint asks to import and run {listing(sorted(foreign))}. If you trust whoever made it, run:\n"
            f"  {command_line(command, *folder, *request.overrides, 'trust_code=true')}"
        )
    return check(values)


def changes(stored: Mapping[str, Any], config: Config, kind: Kind) -> list[Change]:
    old, new = flatten(stored), flatten(config.plain())
    keys = [key for key in old | new if (old.get(key) != new.get(key)) and config.kind_of(key) is kind]
    return [Change(key, old.get(key), new.get(key)) for key in keys]


def _narrowness(key: str, typed_keys: Sequence[str]) -> int:
    """The length of the longest typed name that covers `key`: 0 for an experiment, -1 for none."""
    covering = [len(typed) for typed in typed_keys if f"{key}.".startswith(f"{typed}.")]
    return max(covering, default=0 if "experiment" in typed_keys else -1)


def _nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, name = key.split(".")
        section = nested
        for parent in parents:
            if not isinstance(section.get(parent), dict):
                section[parent] = {}
            section = section[parent]
        section[name] = value
    return nested
