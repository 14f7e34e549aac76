"""From command-line overrides to a checked request."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple, cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from detfit.config.auto import AUTO, STAND_INS, auto_keys, with_values
from detfit.config.checking import flatten, unknown_key
from detfit.config.descriptions import describe_keys
from detfit.config.environment import find_interpolations, with_interpolations
from detfit.config.overrides import GROUPS, is_hydras, key_of, literal, quote_path, quoted
from detfit.config.schema import OWN_BACKBONE, Config
from detfit.config.secrets import conceal_typed_secrets, hide_secrets
from detfit.config.sweeps import Sweeper, no_effect, read_sweeper
from detfit.config.targets import add_to_import_path
from detfit.errors import UserError, first_line

TYPED_OUT = "{...}"

_APP_STATE = (GlobalHydra, JobRuntime, VersionBase)
_FAILURES = (HydraException, OmegaConfBaseException, yaml.YAMLError)


@dataclass(frozen=True)
class Request:
    """A config as the user asked for it, before anything is inherited from a checkpoint."""

    config: Config
    overrides: tuple[str, ...]
    auto_keys: frozenset[str] = frozenset()  # `config` holds only stand-ins for these
    command_values: dict[str, Any] = field(default_factory=dict)  # of the keys that only its command has
    sweeper: Sweeper | None = None
    recipe_keys: tuple[str, ...] = ()  # those that were typed for the run that `recipe` names

    def plain(self) -> dict[str, Any]:
        """As `Config.plain`, with `auto` where that was asked for, and with the command's own keys."""
        values = with_values(self.config.plain(), dict.fromkeys(self.auto_keys, AUTO))
        return values | hide_secrets(self.command_values, {})

    @property
    def typed_keys(self) -> list[str]:
        """The keys and groups that the command names."""
        return [*self.recipe_keys, *map(key_of, self.overrides)]

    @property
    def options(self) -> dict[str, str]:
        """The option that the command chooses for each group that it names."""
        chosen = {
            key_of(override): override.partition("=")[2] for override in self.overrides if key_of(override) in GROUPS
        }
        return {group: option_name(option) for group, option in chosen.items()}


def option_name(option: str) -> str:
    """A group can also be typed out as `{_target_: ...}`, whose arguments may be secrets or paths."""
    return option if re.fullmatch(r"[\w./-]*", option) else TYPED_OUT


def compose(
    overrides: Sequence[str],
    config_dir: str | Path | None = None,
    command: str = "train",
    experiment: str | None = None,
    base: dict[str, Any] | None = None,
) -> Request:
    """Apply Hydra overrides to the shipped configs and to those in `config_dir`.

    `experiment` applies where the overrides name none. It does not count as typed, so a resume takes nothing from it.
    `base` takes the place of config.yaml.
    """
    conceal_typed_secrets(overrides)
    # Hydra refuses `+trainer.fast_dev_run=true`, the habit from other projects, for a key that exists.
    arguments = [quote_path(re.sub(r"^\+(?=\w+\.[^=]*=)", "++", override)) for override in overrides]
    if experiment and "experiment" not in map(key_of, overrides):
        arguments.insert(0, f"+experiment={experiment}")
    if command_keys := describe_keys(f"command/{command}.yaml"):
        arguments.insert(0, f"+command={command}")
    config_dir = _opened(config_dir)
    if config_dir is not None:
        add_to_import_path(str(config_dir))
        if "hydra.searchpath" in map(key_of, overrides):
            raise UserError(no_effect("hydra.searchpath"))

    try:
        values, interpolations, sweeper = _run_hydra(arguments + _search(config_dir), base)
    except _FAILURES as error:
        raise UserError(_explain(error, overrides, config_dir, command_keys, base)) from None
    command_values = {key: values.pop(key, None) for key in command_keys}
    interpolations = {key: text for key, text in interpolations.items() if key not in command_keys}
    auto = auto_keys(values)
    config = with_interpolations(with_values(values, {key: STAND_INS[key] for key in auto}), interpolations)
    return Request(config, tuple(overrides), auto, command_values, sweeper)


def as_override(key: str, value: Any) -> list[str]:
    """A Python value as overrides. A dict sets the keys of a section one by one."""
    if isinstance(value, dict) and "_target_" not in value:
        return [override for name, item in value.items() for override in as_override(f"{key}.{name}", item)]
    if key in GROUPS and isinstance(value, str):
        return [f"{key}={value}"]
    override = f"++{key}={literal(value)}" if isinstance(value, dict) else f"{key}={literal(value)}"
    if key == "model":  # the default model's keys would otherwise become arguments of the user's own
        return ["~model", override]
    return [override]


def chosen_groups(overrides: Sequence[str], config_dir: str | Path | None, groups: Collection[str]) -> set[str]:
    """Those of `groups` that the overrides choose or remove, themselves or through the files that they choose."""
    named = [own for own in overrides if key_of(own) in GROUPS and not own.partition("=")[2].startswith("{")]
    chosen = {key_of(override) for override in named} & set(groups)
    if not named:
        return chosen
    config_dir = _opened(config_dir)
    empty = {"defaults": ["_self_", *({group: None} for group in groups)], "config_dir": None}
    try:
        with _own_hydra():
            choices = _hydra_compose(named + _search(config_dir), empty).hydra.runtime.choices
    except _FAILURES as error:
        raise UserError(_explain(error, named, config_dir, (), None)) from None
    return chosen | {group for group in groups if choices.get(group)}


def group_options(group: str, config_dir: Path | None = None) -> list[str]:
    folders = [_shipped(), *([config_dir] if config_dir else [])]
    return sorted(file.stem for folder in folders for file in (folder / group).glob("*.yaml"))


def _shipped() -> Path:
    return Path(str(resources.files("detfit.configs")))


class _Composed(NamedTuple):
    values: dict[str, Any]
    interpolations: dict[str, str]  # of the values that come from the environment
    sweeper: Sweeper | None


def _run_hydra(arguments: list[str], base: dict[str, Any] | None = None) -> _Composed:
    with _own_hydra():
        composed = _hydra_compose(arguments, base)
        with open_dict(composed):
            settings = _unresolved(composed.pop("hydra"))
        values = cast(dict[str, Any], OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))
        # No shipped file changes Hydra's settings, and a user's files come with hydra.searchpath.
        sweeper = read_sweeper(settings, _hydras_defaults()) if settings["overrides"]["hydra"] else None
        return _Composed(values, find_interpolations(composed, values), sweeper)


def _hydra_compose(arguments: list[str], base: dict[str, Any] | None) -> DictConfig:
    if base is not None:
        ConfigStore.instance().store("base", base)
    return hydra.compose("config" if base is None else "base", arguments, return_hydra_config=True)


@cache
def _hydras_defaults() -> dict[str, Any]:
    return _unresolved(hydra.compose(return_hydra_config=True).hydra)


def _unresolved(section: DictConfig) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(section, enum_to_str=True))


@contextmanager
def _own_hydra() -> Iterator[None]:
    """Hydra keeps its state in singletons, and has no public way to compose beside an app that is using them."""
    store, singletons = ConfigStore.instance(), Singleton._instances
    theirs = {kind: singletons.pop(kind) for kind in _APP_STATE if kind in singletons}
    their_schemas = store.repo  # one called `config` would be merged into ours
    store.repo = {name: schema for name, schema in their_schemas.items() if name.startswith(("hydra", "_dummy"))}
    try:
        with hydra.initialize_config_module("detfit.configs", version_base="1.3"):
            # Hydra has now loaded its plugins. Optuna's would clash with configs/hydra/sweeper/optuna.yaml.
            sweepers = {"basic.yaml": store.repo["hydra"]["sweeper"]["basic.yaml"]}
            store.repo["hydra"] = store.repo["hydra"] | {"sweeper": sweepers}
            yield
    finally:
        Singleton._instances = {kind: own for kind, own in singletons.items() if kind not in _APP_STATE} | theirs
        store.repo = their_schemas


def _search(config_dir: Path | None) -> list[str]:
    if config_dir is None:
        return []
    escaped = str(config_dir).replace("${", r"\${")  # Hydra interpolates every value but its search path
    return [f"config_dir={quoted(escaped)}", f"hydra.searchpath=[{quoted(f'file://{config_dir}')}]"]


def _opened(given: str | Path | None) -> Path | None:
    """The absolute path of a --config-dir that can be used."""
    if given is None:
        return None
    config_dir = Path(given).expanduser().absolute()
    if not config_dir.is_dir():
        raise UserError(f"--config-dir {config_dir} is not a folder. Give the folder that holds your config groups.")
    for group in GROUPS:
        for name in group_options(group):
            if (file := config_dir / group / f"{name}.yaml").exists():
                raise UserError(f"{file} has the name of a built-in config, which Hydra would use instead. Rename it.")
    return config_dir


def _explain(
    error: Exception,
    overrides: Sequence[str],
    config_dir: Path | None,
    command_keys: Iterable[str],
    base: dict[str, Any] | None,
) -> str:
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        if is_hydras(group):
            return no_effect(f"{group}/{name}")
        options = ", ".join(group_options(group, config_dir))
        return f"There is no {group} called {name!r}. Choose from {options}, or point --config-dir at your own."
    if "merging override hydra.searchpath" in str(error):
        return f"Hydra cannot search --config-dir {config_dir}, because of the ${{ in it. Rename or link the folder."
    for override in overrides:
        key, unparsed = key_of(override), isinstance(error, OverrideParseException) and error.override == override
        if re.search("Ambiguous value|Sweep parameters", str(error)) and override in str(error):
            return f"{override} has several values. Add --multirun to train with each, or write a list as [a,b]."
        if key == "experiment" and "Could not override 'experiment'" in str(error):
            return f"An experiment is added with a plus sign. Write +{override}."
        if is_hydras(key) and f"Could not override '{key}'" in str(error):
            return no_effect(key)
        if f"Could not override '{key}'" in str(error) or (unparsed and re.fullmatch(r"\+*[\w.]+", override)):
            groups = [other for other in overrides if key_of(other) in GROUPS and other != override]
            known = flatten(_run_hydra(groups + _search(config_dir), base).values) | dict.fromkeys(command_keys)
            if key.startswith("backbone.") and known.get("backbone.kind") == "builtin":
                return f"{OWN_BACKBONE}."
            if not unparsed or key not in [*known, *GROUPS]:
                message = unknown_key(key, override.partition("=")[2], list(known))
                return f"{message} Write key=value." if unparsed else message
    if isinstance(error, OverrideParseException):
        return (
            f"Cannot read {error.override!r}. Write key=value, and quote a value that has spaces or punctuation: "
            "\"data.classes=['traffic light']\"."
        )
    detail = " ".join(str(error).split()) if isinstance(error, yaml.YAMLError) else first_line(error)
    return f"Cannot compose the config: {detail.rstrip('.')}. Correct that setting or file."
