"""From command-line overrides to a checked request."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from itertools import product
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from detfit.config.checking import check, flatten, unknown_key
from detfit.config.schema import OWN_BACKBONE, Config
from detfit.errors import UserError, first_line

GROUPS = ("experiment", "model", "backbone", "augment", "optim", "logger")

_PATH_KEY = re.compile(
    r"data\.root|data\.\w+\.(annotations|images)|(backbone|model)\.weights"
    r"|run_dir|resume|init_from|checkpoint|annotations|predictions|source|output"
)


@dataclass(frozen=True)
class Request:
    """A config as the user asked for it, before anything is inherited from a checkpoint."""

    config: Config
    overrides: tuple[str, ...]

    @property
    def typed_keys(self) -> list[str]:
        """The keys and groups that the command names."""
        return [_key(override) for override in self.overrides]


def compose(overrides: Sequence[str], config_dir: str | Path | None = None) -> Request:
    """Apply Hydra overrides to the shipped configs and to those in `config_dir`."""
    arguments = [_quote_path(override) for override in overrides]
    if config_dir is not None:
        config_dir = Path(config_dir).expanduser().absolute()
        _refuse_shadowed_files(config_dir)

    try:
        values = _run_hydra(arguments + _search(config_dir))
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise UserError(_explain(error, overrides, config_dir)) from None
    return Request(check(values), tuple(overrides))


def as_override(key: str, value: Any) -> list[str]:
    """A Python value as overrides. A dict sets the keys of a section one by one."""
    if isinstance(value, dict) and "_target_" not in value:
        return [override for name, item in value.items() for override in as_override(f"{key}.{name}", item)]
    if key in GROUPS and isinstance(value, str):
        return [f"{key}={value}"]
    return [f"{'++' * isinstance(value, dict)}{key}={_literal(value)}"]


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
        sweep = parsed.is_sweep_override() and _key(override) != "run_dir"
        choices.append(
            [f"{override.partition('=')[0]}={value}" for value in parsed.sweep_string_iterator()]
            if sweep
            else [override]
        )
    return [list(trial) for trial in product(*choices)]


def group_options(group: str, config_dir: Path | None = None) -> list[str]:
    folders = [_shipped(), *([config_dir] if config_dir else [])]
    return sorted(file.stem for folder in folders for file in (folder / group).glob("*.yaml"))


def _shipped() -> Path:
    return Path(str(resources.files("detfit.configs")))


def _run_hydra(arguments: list[str]) -> dict[str, Any]:
    with hydra.initialize_config_module("detfit.configs", version_base="1.3"):
        composed = hydra.compose("config", arguments)
        return cast(dict[str, Any], OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))


def _search(config_dir: Path | None) -> list[str]:
    if config_dir is None:
        return []
    return [f"config_dir={_quoted(str(config_dir))}", f"hydra.searchpath=[{_quoted(f'file://{config_dir}')}]"]


def _key(override: str) -> str:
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
    if _PATH_KEY.fullmatch(_key(override)) and value not in ("", "null") and value[0] not in "'\"":
        return f"{key}={_quoted(value)}"
    return override


def _refuse_shadowed_files(config_dir: Path) -> None:
    if not config_dir.is_dir():
        raise UserError(f"--config-dir {config_dir} is not a folder. Give the folder that holds your config groups.")
    for group in GROUPS:
        for name in group_options(group):
            if (file := config_dir / group / f"{name}.yaml").exists():
                raise UserError(f"{file} has the name of a built-in config, which Hydra would use instead. Rename it.")


def _explain(error: Exception, overrides: Sequence[str], config_dir: Path | None) -> str:
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        options = ", ".join(group_options(group, config_dir))
        return f"There is no {group} called {name!r}. Choose from {options}, or point --config-dir at your own."
    if isinstance(error, OverrideParseException):
        return (
            f"Cannot read {error.override!r}. Write key=value, and quote a value that has spaces or punctuation: "
            "\"data.classes=['traffic light']\"."
        )
    for override in overrides:
        key = _key(override)
        if "Ambiguous value" in str(error) and override in str(error):
            return f"{override} has several values. Add --multirun to train with each, or write a list as [a,b]."
        if f"Could not override '{key}'" in str(error):
            if key == "experiment":
                return f"An experiment is added with a plus sign. Write +{override}."
            known = _run_hydra(
                [other for other in overrides if _key(other) in GROUPS and other != override] + _search(config_dir)
            )
            if key.startswith("backbone.") and known["backbone"].get("kind") == "builtin":
                return f"{OWN_BACKBONE}."
            return unknown_key(key, list(flatten(known)))
    detail = " ".join(str(error).split()) if isinstance(error, yaml.YAMLError) else first_line(error)
    return f"Cannot compose the config: {detail.rstrip('.')}. Correct that setting or file."
