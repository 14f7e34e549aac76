"""Users' own classes, named in the config by `_target_`."""

import inspect
import sys
from typing import Any

from hydra.utils import get_object

from detfit.config.schema import Target
from detfit.errors import UserError, first_line


def add_to_import_path(config_dir: str | None) -> None:
    if config_dir is not None and config_dir not in sys.path:
        sys.path.insert(0, config_dir)


def targets_in(value: Any) -> set[str]:
    """Every `_target_` in plain config values, however deeply nested."""
    if isinstance(value, dict):
        own = {str(value["_target_"])} if "_target_" in value else set()
        return own | targets_in(list(value.values()))
    return set().union(*map(targets_in, value)) if isinstance(value, list) else set()


def accepts(config: Target, argument: str) -> bool:
    return argument in inspect.signature(_import(config)).parameters


def check_arguments(config: Target, **offered: Any) -> None:
    signature = inspect.signature(_import(config))
    try:
        signature.bind(**config.arguments | offered)
    except TypeError as error:
        raise UserError(f"{config.target} does not fit its config: {error}. It takes {signature}.") from error


def instantiate(config: Target, **offered: Any) -> Any:
    """Call the target with its configured arguments, and with those of `offered` that its signature names.

    Hydra's own `instantiate` is not used, because it would resolve `${...}` in values that come from a checkpoint.
    """
    wanted = {name: value for name, value in offered.items() if accepts(config, name)}
    check_arguments(config, **wanted)
    return _import(config)(**_nested(config.arguments) | wanted)


def instantiate_as(base: type, config: Target) -> Any:
    if not isinstance(built := instantiate(config), base):
        raise UserError(f"{config.target} is not a Lightning {base.__name__}. Make it a subclass of one.")
    return built


def _import(config: Target) -> Any:
    try:
        return get_object(config.target)
    except (ImportError, ValueError) as error:
        raise UserError(
            f"Cannot import {config.target}: {first_line(error.__cause__ or error)}. "
            "Write it as module.Class, and install the module or pass its folder as --config-dir."
        ) from error


def _nested(value: Any) -> Any:
    if isinstance(value, dict):
        if "_target_" in value:
            return instantiate(Target.model_validate(value))
        return {name: _nested(item) for name, item in value.items()}
    return [_nested(item) for item in value] if isinstance(value, list) else value
