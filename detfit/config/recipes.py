"""`recipe=RUN`: a run's stored settings take the place of config.yaml, and the command's go on top as always."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from detfit.config.auto import AUTO
from detfit.config.checking import check, flatten, nest
from detfit.config.compose import Request, chosen_groups, compose
from detfit.config.environment import as_source
from detfit.config.fields import Kind
from detfit.config.inherit import require_trusted_code
from detfit.config.overrides import key_of
from detfit.config.secrets import map_leaves
from detfit.config.targets import add_to_import_path, targets_in
from detfit.errors import UserError

_OF_THAT_RUN_ALONE = ("save.mirror",)
# A run of format 1 has these guards off, which suits only its own data and start.
_GUARDS = ("data.leaked_images", "data.group_by", "data.ignore_problems")
# For a typed key, the stored values that followed from its old value, unless they were typed too.
_DERIVED_FROM = {
    "compile": ("size_buckets",),
    "init_from": ("init_classes", "data.class_ids", "val.at_start", "data.leaked_images"),
    "data.root": ("init_classes", *_GUARDS),
    "data.sources": ("init_classes", *_GUARDS),
    "data.fold": ("data.group_by",),
    "data.folds": ("data.group_by",),
}
_SPLIT_PATH = re.compile(r"data\.\w+\.(annotations|images)")
_ALTERNATIVES = {"data.root": "data.sources", "data.sources": "data.root"}


class RunSettings(NamedTuple):
    config: dict[str, Any]
    typed_keys: list[str]  # as `typed_so_far` gives them
    locates_dataset: bool = True


def on_recipe(run: RunSettings, overrides: Sequence[str], config_dir: str | Path | None, trusted: bool) -> Request:
    """A group that the command chooses, itself or through a file such as `model=detr`'s, replaces its whole section."""
    typed = [key_of(override) for override in overrides]
    if not (run.locates_dataset or {"data.root", "data.sources"} & set(typed)):
        raise UserError("An export does not say where its dataset is. Add data.root=DIR.")
    shipped = yaml.safe_load(resources.files("detfit.configs").joinpath("config.yaml").read_bytes())
    usual_options = {group: option for entry in shipped.pop("defaults")[1:] for group, option in entry.items()}
    replaced = chosen_groups(overrides, config_dir, usual_options)
    if "model" in replaced and run.config["backbone"].get("kind") == "builtin":
        replaced.add("backbone")

    dropped = [*replaced, *_OF_THAT_RUN_ALONE, *(_ALTERNATIVES[key] for key in typed if key in _ALTERNATIVES)]
    dropped += [key for name in typed for key in _DERIVED_FROM.get(name, ()) if key not in run.typed_keys]
    if "data.root" in typed:  # a full path leads into the other dataset
        paths = {key: path for key, path in flatten(run.config).items() if _SPLIT_PATH.fullmatch(key)}
        dropped += [key for key, path in paths.items() if path and Path(path).is_absolute()]
    if not trusted:
        dropped.append("config_dir")
    kept = _kept(run.config, dropped, typed)
    sources = map_leaves(nest(kept), lambda key, value: as_source(key, value, trusted))
    options = [{group: option if group in replaced else None} for group, option in usual_options.items()]
    base = nest(flatten(shipped) | flatten(sources)) | {"defaults": ["_self_", *options]}
    request = compose(overrides, config_dir, base=base)

    if request.config.resume not in (None, AUTO):
        raise UserError("recipe starts a new run, and resume goes on with an old one. Remove one of them.")
    foreign = targets_in(request.config.plain(), given=False) & targets_in(sources)
    require_trusted_code(foreign, request, "train")
    add_to_import_path(request.config.config_dir)
    # `size` has nothing left to plan, and would be refused for that.
    still_typed = [key for key in run.typed_keys if not _is_under(key.partition("=")[0], [*dropped, *typed, "size"])]
    return replace(request, recipe_keys=tuple(still_typed))


def _kept(stored: dict[str, Any], dropped: Collection[str], typed: Collection[str]) -> dict[str, Any]:
    """By dotted key. One that is typed stays without its value, which may need a variable or trust."""
    config = check(stored)
    return {
        key: None if key in typed else value
        for key, value in flatten(stored).items()
        if config.kind_of(key) is not Kind.PLACEMENT and not _is_under(key, dropped)
    }


def _is_under(key: str, sections: Collection[str]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)
