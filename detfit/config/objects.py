"""The arguments of a call from Python as config values. An object is replaced by a `_target_` that stands for it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from typing import Any

import numpy as np

from detfit.config.compose import as_override
from detfit.config.targets import GIVEN, give

_SPLIT = re.compile(r"data(\.sources\.\d+)?\.(train|val|test)")
_BY_NAME = ("callbacks", "val.metrics")


@contextmanager
def overrides_for(settings: Mapping[str, Any]) -> Iterator[list[str]]:
    """The objects among `settings` can be used until the block ends."""
    try:
        yield [override for key, value in settings.items() for override in as_override(key, _plain(key, value))]
    finally:
        GIVEN.clear()


def _plain(key: str, value: Any, is_argument: bool = False) -> Any:
    """`is_argument` is true within the arguments of a `_target_`, where a class is passed on and not called."""
    if value is None or isinstance(value, str | int | float | np.generic):
        return value
    if isinstance(value, PathLike):
        return value.__fspath__()
    if _SPLIT.fullmatch(key) and (not isinstance(value, dict) or "_target_" in value):
        value = {"dataset": value}
    if key.endswith(".dataset") and isinstance(value, list | tuple):  # of samples, not of config values
        return give(key, value, by_name=False)
    if key in _BY_NAME and not isinstance(value, dict):
        value = _named(value if isinstance(value, list | tuple) else [value])
    if isinstance(value, dict):
        target = value.get("_target_")
        inside = is_argument or target is not None
        plain = {name: _plain(f"{key}.{name}", item, inside) for name, item in value.items() if name != "_target_"}
        if target is None:
            return plain
        return plain | ({"_target_": target} if isinstance(target, str) else give(key, target, by_name=True))
    if isinstance(value, list | tuple):
        return [_plain(f"{key}.{number}", item, is_argument) for number, item in enumerate(value)]
    return give(key, value, by_name=not is_argument)


def _named(parts: list[Any] | tuple[Any, ...]) -> dict[str, Any]:
    names = [re.sub(r"\W", "", getattr(part, "__name__", type(part).__name__)) for part in parts]
    return {
        n if names.count(n) == 1 else f"{n}_{i}": part for i, (n, part) in enumerate(zip(names, parts, strict=True))
    }
