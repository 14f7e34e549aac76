"""Users' own parts: named in the config by `_target_`, or given as objects from Python."""

import inspect
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import cloudpickle
from hydra.utils import get_object

from detfit.config.fields import Target
from detfit.errors import DetfitError, UserError, first_line

GIVEN: dict[str, bytes] = {}
"""The objects of the current call from Python, by config key. Pickled, so that each use and each rank has a copy."""


def give(key: str, value: object, by_name: bool) -> dict[str, str]:
    """What stands for an object in the config. `by_name` stores just the name of what can be imported."""
    named = value if inspect.isclass(value) or inspect.isfunction(value) else type(value)
    name = f"{named.__module__}.{named.__qualname__}"
    if by_name and named is value and named.__module__ != "__main__" and "<" not in name:
        return {"_target_": name}
    try:
        GIVEN[key] = cloudpickle.dumps(value)
    except (TypeError, pickle.PicklingError) as error:
        raise UserError(
            f"{key} cannot be sent to the ranks' processes: {first_line(error)}. Open files and connections on first "
            'use, or give the class with its arguments: {"_target_": MyClass, "path": ...}.'
        ) from error
    return {"_target_": name, "_object_": key}


def add_to_import_path(config_dir: str | None) -> None:
    if config_dir is not None and config_dir not in sys.path:
        sys.path.insert(0, config_dir)


def targets_in(value: Any, given: bool = True) -> set[str]:
    """Every `_target_` in plain config values, however deeply nested. Without `given`, only those that are imported."""
    if isinstance(value, dict):
        own = {str(value["_target_"])} if "_target_" in value and (given or "_object_" not in value) else set()
        return own | targets_in(list(value.values()), given)
    return set().union(*(targets_in(item, given) for item in value)) if isinstance(value, list) else set()


def parameters(config: Target) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(found).parameters) if _is_factory(found := _find(config), config) else {}


def class_of(config: Target) -> type:
    """Without making an instance. For a function, that is only the class of functions."""
    return found if inspect.isclass(found := _find(config)) else type(found)


def check_arguments(config: Target, **offered: Any) -> None:
    if _is_factory(found := _find(config), config):
        _bind(config, found, offered, whole=not config.is_partial)


def instantiate(config: Target, **offered: Any) -> Any:
    """Call the target with its configured arguments, and with those of `offered` that its signature names.

    Hydra's own `instantiate` is not used, because it would resolve `${...}` in values that come from a checkpoint.
    """
    return _instantiate(config, offered, config.is_partial)


def instantiate_as(base: type, config: Target, **offered: Any) -> Any:
    if not isinstance(built := instantiate(config, **offered), base):
        raise UserError(f"{config.target} is not a Lightning {base.__name__}. Make it a subclass of one.")
    return built


def instantiate_callable(config: Target, **offered: Any) -> Callable[..., Any]:
    """A function that still lacks arguments is the callable itself. Any other target makes one."""
    found = _find(config)
    lacking = inspect.isfunction(found) or isinstance(found, partial)
    if lacking:
        signature = inspect.signature(found)
        bound = _bind(config, found, {k: v for k, v in offered.items() if k in signature.parameters}, whole=False)
        needed = (p for p in signature.parameters.values() if p.default is p.empty and p.kind is not p.VAR_KEYWORD)
        lacking = any(parameter.name not in bound.arguments for parameter in needed)
    if not callable(built := _instantiate(config, offered, config.is_partial or lacking)):
        raise UserError(f"{config.target} gives a {type(built).__name__}. Give a function, or a class with __call__.")
    return built


@contextmanager
def trying(part: str, expected: str) -> Iterator[None]:
    """For the trial of a user's part before the ranks start."""
    try:
        yield
    except DetfitError:
        raise
    except Exception as error:
        raise UserError(f"{part} failed with {type(error).__name__}: {first_line(error)}\n{expected}") from error


def _instantiate(config: Target, offered: dict[str, Any], as_partial: bool) -> Any:
    if not _is_factory(found := _find(config), config):
        return found
    wanted = {name: value for name, value in offered.items() if name in inspect.signature(found).parameters}
    _bind(config, found, wanted, whole=not as_partial)
    call = partial(found, *_nested(config.positional), **_nested(config.arguments) | wanted)
    return call if as_partial else call()


def _bind(config: Target, factory: Any, offered: dict[str, Any], whole: bool) -> inspect.BoundArguments:
    signature = inspect.signature(factory)
    try:
        return (signature.bind if whole else signature.bind_partial)(*config.positional, **config.arguments | offered)
    except TypeError as error:
        raise UserError(f"{config.target} does not fit its config: {error}. It takes {signature}.") from error


def _is_factory(found: object, config: Target) -> bool:
    """As opposed to an object that is ready for use."""
    is_code = inspect.isclass(found) or inspect.isroutine(found) or isinstance(found, partial)
    return is_code or bool(callable(found) and (config.arguments or config.positional))


def _find(config: Target) -> Any:
    if key := config.object_key:
        if key not in GIVEN:
            raise UserError(
                f"{key} was given from Python, as {config.target}, and a checkpoint holds no code. Make this call from "
                "Python, and give it again."
            )
        return pickle.loads(GIVEN[key])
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
            target = Target.model_validate(value)
            # A function among the arguments is meant as that function, unless the config calls it.
            is_given_code = target.object_key is not None and not (target.arguments or target.positional)
            return _find(target) if is_given_code else instantiate(target)
        return {name: _nested(item) for name, item in value.items()}
    return [_nested(item) for item in value] if isinstance(value, list) else value
