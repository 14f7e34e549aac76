"""A secret of a logger, callback or dataset is stored as an environment variable's name, and read from there again."""

import os
import re
from collections.abc import Callable
from typing import Any

from detfit.errors import UserError, without_secrets

_SECRET_KEY = re.compile(
    r"[._-](password|passwd|secret|token|(api|access|secret)_?key|authorization|webhook\w*)$", re.I
)
_MAY_BE_SECRET = re.compile(r"(logger|callbacks|data\..+\.dataset|val\.metrics)\.")
_MLFLOW_KEY = "logger.tracking_uri"


def hide_secrets(values: dict[str, Any]) -> dict[str, Any]:
    def hide(key: str, text: str) -> str:
        if _variable_in(text) or not ((text and _SECRET_KEY.search(key)) or without_secrets(text) != text):
            return text
        own = "MLFLOW_TRACKING_URI" if key == _MLFLOW_KEY else re.sub(r"\W", "_", key).upper()
        return f"${{oc.env:{next((name for name in (own, *sorted(os.environ)) if os.getenv(name) == text), own)}}}"

    return _with_strings_changed(values, hide)


def restore_secrets(values: dict[str, Any]) -> dict[str, Any]:
    def restore(key: str, text: str) -> str:
        # Elsewhere in a built-in logger, which needs no trust_code, a checkpoint could send any variable to its server.
        trusted = key == _MLFLOW_KEY or not key.startswith("logger.") or "_target_" in values["logger"]
        if not trusted or not (name := _variable_in(text)):
            return text
        if name not in os.environ:
            raise UserError(f"{key} holds a secret, so it was not stored. Set the environment variable {name} to it.")
        return os.environ[name]

    return _with_strings_changed(values, restore)


def _variable_in(text: str) -> str | None:
    return found[1] if (found := re.fullmatch(r"\$\{oc\.env:(\w+)\}", text)) else None


def _with_strings_changed(values: dict[str, Any], change: Callable[[str, str], str]) -> dict[str, Any]:
    def visit(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: visit(f"{key}.{name}", item) for name, item in value.items()}
        if isinstance(value, list):
            return [visit(f"{key}.{number}", item) for number, item in enumerate(value)]
        return change(key, value) if isinstance(value, str) and _MAY_BE_SECRET.match(key) else value

    return {section: visit(section, value) for section, value in values.items()}
