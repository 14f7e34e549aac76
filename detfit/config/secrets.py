"""The form in which a config is stored and printed: with the name of an environment variable for each secret."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from detfit.redaction import conceal, redact_url

VARIABLE = re.compile(r"\$\{oc\.env:(\w+)\}")

_SECRET_NAME = r"(?:password|passwd|secret|token|(?:api|access|secret)_?key|authorization|webhook\w*)"
_SECRET_KEY = re.compile(rf"[._-]{_SECRET_NAME}$", re.IGNORECASE)
_TYPED_SECRET = re.compile(rf"""{_SECRET_NAME}\s*[:=]\s*['"]?([^,'"}}$]+)""", re.IGNORECASE)
_SIGNATURE = re.compile(rf"[?&][\w-]*(?:{_SECRET_NAME}|pwd|key|sig\w*|credential)=[^&]", re.IGNORECASE)
_DOWNLOAD_KEYS = ("resume", "init_from", "recipe", "checkpoint", "baseline")  # a resume never reads these


def hide_secrets(values: dict[str, Any], interpolations: Mapping[str, str]) -> dict[str, Any]:
    """`interpolations` go in place of their keys' values. A secret that was typed out gets a variable's name too."""

    def hide(key: str, value: Any) -> Any:
        shown = value if value is None else interpolations.get(key, value)
        if not isinstance(shown, str):
            return shown
        if key in _DOWNLOAD_KEYS:
            return redact_url(shown)
        typed = VARIABLE.sub("", shown)
        is_named_secret = typed == shown != "" and _SECRET_KEY.search(key) and is_argument(values, key)
        if VARIABLE.search(shown.partition("?")[2]) and not _SIGNATURE.search(typed):
            typed = typed.partition("?")[0]  # the user has marked which part of the query is secret
        if is_named_secret or redact_url(typed) != typed:
            conceal(value)
            return variable_for(key, value)
        return shown

    return map_leaves(values, hide, whole=interpolations)


def conceal_typed_secrets(overrides: Iterable[str]) -> None:
    """Before Hydra reads them, since its errors quote an override whole."""
    for override in overrides:
        for secret in _TYPED_SECRET.findall(override):
            conceal(secret)


def variable_for(key: str, secret: object) -> str:
    """The interpolation of the variable that holds the secret, or else of the one that a resume will ask for."""
    own = "MLFLOW_TRACKING_URI" if key == "logger.tracking_uri" else re.sub(r"\W", "_", key).upper()
    name = next((name for name in (own, *sorted(os.environ)) if os.getenv(name) == secret), own)
    return f"${{oc.env:{name}}}"


def is_argument(values: Any, key: str) -> bool:
    """Whether a dotted key lies inside a `_target_`, where it goes to the user's own code."""
    for name in key.split(".")[:-1]:
        values = values[int(name)] if isinstance(values, list) else values.get(name, {})
        if isinstance(values, dict) and "_target_" in values:
            return True
    return False


def map_leaves(values: dict[str, Any], change: Callable[[str, Any], Any], whole: Collection[str] = ()) -> Any:
    """A copy with `change(dotted key, value)` for each value, also inside lists. The keys in `whole` are not opened."""

    def visit(key: str, value: Any) -> Any:
        if isinstance(value, dict) and key not in whole:
            return {name: visit(f"{key}.{name}", item) for name, item in value.items()}
        if isinstance(value, list) and key not in whole:
            return [visit(f"{key}.{number}", item) for number, item in enumerate(value)]
        return change(key, value)

    return {section: visit(section, value) for section, value in values.items()}


def leaves(values: dict[str, Any], whole: Collection[str] = ()) -> dict[str, Any]:
    found: dict[str, Any] = {}
    map_leaves(values, found.__setitem__, whole)
    return found
