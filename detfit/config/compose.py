"""From command-line overrides to a checked request."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import resources
from itertools import product
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.version import VersionBase
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from detfit.config.auto import AUTO, STAND_INS, auto_keys, with_values
from detfit.config.checking import flatten, unknown_key
from detfit.config.descriptions import describe_keys
from detfit.config.environment import find_interpolations, with_interpolations
from detfit.config.schema import OWN_BACKBONE, Config
from detfit.config.secrets import conceal_typed_secrets, hide_secrets
from detfit.config.targets import add_to_import_path
from detfit.errors import UserError, first_line

GROUPS = ("experiment", "model", "backbone", "augment", "optim", "logger")
TYPED_OUT = "{...}"

_APP_STATE = (GlobalHydra, JobRuntime, VersionBase)
_QUOTES = "'\""
_PATH_KEY = re.compile(
    r"data\.(root|sources)|data\.\w+\.(annotations|images)|(backbone|model)\.weights"
    r"|run_dir|save\.mirror|resume|init_from|checkpoint|baseline|annotations|predictions|source|output"
)


@dataclass(frozen=True)
class Request:
    """A config as the user asked for it, before anything is inherited from a checkpoint."""

    config: Config
    overrides: tuple[str, ...]
    auto_keys: frozenset[str] = frozenset()  # `config` holds only stand-ins for these
    command_values: dict[str, Any] = field(default_factory=dict)  # of the keys that only its command has

    def plain(self) -> dict[str, Any]:
        """As `Config.plain`, with `auto` where that was asked for, and with the command's own keys."""
        values = with_values(self.config.plain(), dict.fromkeys(self.auto_keys, AUTO))
        return values | hide_secrets(self.command_values, {})

    @property
    def typed_keys(self) -> list[str]:
        """The keys and groups that the command names."""
        return [key_of(override) for override in self.overrides]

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
) -> Request:
    """Apply Hydra overrides to the shipped configs and to those in `config_dir`.

    `experiment` applies where the overrides name none. It does not count as typed, so a resume takes nothing from it.
    """
    conceal_typed_secrets(overrides)
    # Hydra refuses `+trainer.fast_dev_run=true`, the habit from other projects, for a key that exists.
    arguments = [_quote_path(re.sub(r"^\+(?=\w+\.[^=]*=)", "++", override)) for override in overrides]
    if experiment and "experiment" not in map(key_of, overrides):
        arguments.insert(0, f"+experiment={experiment}")
    if command_keys := describe_keys(f"command/{command}.yaml"):
        arguments.insert(0, f"+command={command}")
    if config_dir is not None:
        config_dir = Path(config_dir).expanduser().absolute()
        _refuse_shadowed_files(config_dir)
        add_to_import_path(str(config_dir))

    try:
        values, interpolations = _run_hydra(arguments + _search(config_dir))
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise UserError(_explain(error, overrides, config_dir, command_keys)) from None
    command_values = {key: values.pop(key, None) for key in command_keys}
    interpolations = {key: text for key, text in interpolations.items() if key not in command_keys}
    auto = auto_keys(values)
    config = with_interpolations(with_values(values, {key: STAND_INS[key] for key in auto}), interpolations)
    return Request(config, tuple(overrides), auto, command_values)


def as_override(key: str, value: Any) -> list[str]:
    """A Python value as overrides. A dict sets the keys of a section one by one."""
    if isinstance(value, dict) and "_target_" not in value:
        return [override for name, item in value.items() for override in as_override(f"{key}.{name}", item)]
    if key in GROUPS and isinstance(value, str):
        return [f"{key}={value}"]
    override = f"++{key}={_literal(value)}" if isinstance(value, dict) else f"{key}={_literal(value)}"
    if key == "model":  # the default model's keys would otherwise become arguments of the user's own
        return ["~model", override]
    return [override]


def expand_sweep(overrides: Sequence[str]) -> list[list[str]]:
    """Every combination of Hydra's sweeps: `seed=0,1`, `optim.lr=choice(...)`, `epochs=range(1,4)`."""
    choices = []
    for override in overrides:
        try:
            parsed = OverridesParser.create().parse_override(override if "," in override else _quote_path(override))
        except OverrideParseException:
            choices.append([override])  # `compose` explains it, or quotes it
            continue
        if parsed.is_sweep_override() and not parsed.is_discrete_sweep():
            raise UserError(f"{override} is a continuous sweep. List the values, or use range(start,stop,step).")
        sweep = parsed.is_sweep_override() and key_of(override) != "run_dir"
        key = override.partition("=")[0]
        choices.append([f"{key}={value}" for value in parsed.sweep_string_iterator()] if sweep else [override])
    return [list(trial) for trial in product(*choices)]


def group_options(group: str, config_dir: Path | None = None) -> list[str]:
    folders = [_shipped(), *([config_dir] if config_dir else [])]
    return sorted(file.stem for folder in folders for file in (folder / group).glob("*.yaml"))


def _shipped() -> Path:
    return Path(str(resources.files("detfit.configs")))


def _run_hydra(arguments: list[str]) -> tuple[dict[str, Any], dict[str, str]]:
    """The values, and the interpolations of those that come from the environment."""
    with _callers_hydra_set_aside(), hydra.initialize_config_module("detfit.configs", version_base="1.3"):
        composed = hydra.compose("config", arguments)
        values = cast(dict[str, Any], OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))
        return values, find_interpolations(composed, values)


@contextmanager
def _callers_hydra_set_aside() -> Iterator[None]:
    """Hydra keeps its state in singletons, and has no public way to compose beside an app that is using them."""
    store, singletons = ConfigStore.instance(), Singleton._instances
    theirs = {kind: singletons.pop(kind) for kind in _APP_STATE if kind in singletons}
    their_schemas = store.repo  # one called `config` would be merged into ours
    store.repo = {name: schema for name, schema in their_schemas.items() if name.startswith(("hydra", "_dummy"))}
    try:
        yield
    finally:
        Singleton._instances = {kind: own for kind, own in singletons.items() if kind not in _APP_STATE} | theirs
        store.repo = their_schemas


def _search(config_dir: Path | None) -> list[str]:
    if config_dir is None:
        return []
    escaped = str(config_dir).replace("${", r"\${")  # Hydra interpolates every value but its search path
    return [f"config_dir={_quoted(escaped)}", f"hydra.searchpath=[{_quoted(f'file://{config_dir}')}]"]


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _literal(value: Any) -> str:
    if isinstance(value, str | Path):
        return _quoted(str(value))
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{_literal(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_literal, value))}]"
    return "null" if value is None else str(value)


def _quote_path(override: str) -> str:
    """Hydra's grammar rejects brackets, commas and accents, which paths are full of."""
    key, _, value = override.partition("=")
    if not _PATH_KEY.fullmatch(key_of(override)) or value in ("", "null"):
        return override
    value = _uninterpolated(value)
    return f"{key}={value if value[0] in _QUOTES or key_of(override) == 'data.sources' else _quoted(value)}"


def _uninterpolated(path: str) -> str:
    """Escape each `${` that begins no resolver or setting, as `${oc.env:DATA}` and `${seed}` do."""
    settings = [*Config.model_fields, "checkpoint", "split", "source", "to"]
    meant = rf"\s*([\w.]+:|\.*({'|'.join(settings)})\b)"
    return re.sub(rf"(?<!\\)\$\{{(?!{meant})", r"\\${", path)


def _refuse_shadowed_files(config_dir: Path) -> None:
    if not config_dir.is_dir():
        raise UserError(f"--config-dir {config_dir} is not a folder. Give the folder that holds your config groups.")
    for group in GROUPS:
        for name in group_options(group):
            if (file := config_dir / group / f"{name}.yaml").exists():
                raise UserError(f"{file} has the name of a built-in config, which Hydra would use instead. Rename it.")


def _explain(error: Exception, overrides: Sequence[str], config_dir: Path | None, command_keys: Iterable[str]) -> str:
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        options = ", ".join(group_options(group, config_dir))
        return f"There is no {group} called {name!r}. Choose from {options}, or point --config-dir at your own."
    if "merging override hydra.searchpath" in str(error):
        return f"Hydra cannot search --config-dir {config_dir}, because of the ${{ in it. Rename or link the folder."
    for override in overrides:
        key, unparsed = key_of(override), isinstance(error, OverrideParseException) and error.override == override
        if "Ambiguous value" in str(error) and override in str(error):
            return f"{override} has several values. Add --multirun to train with each, or write a list as [a,b]."
        if key == "experiment" and "Could not override 'experiment'" in str(error):
            return f"An experiment is added with a plus sign. Write +{override}."
        if f"Could not override '{key}'" in str(error) or (unparsed and re.fullmatch(r"\+*[\w.]+", override)):
            groups = [other for other in overrides if key_of(other) in GROUPS and other != override]
            known = flatten(_run_hydra(groups + _search(config_dir))[0]) | dict.fromkeys(command_keys)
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
