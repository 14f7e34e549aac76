"""Hydra's overrides as text: their keys, their quoting, and writing Python values as such."""

import re
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from detfit.config.schema import Config

GROUPS = ("experiment", "model", "backbone", "augment", "optim", "logger")

_QUOTES = "'\""
_PATH_KEY = re.compile(
    r"data\.(root|sources)|data\.\w+\.(annotations|images)|(backbone|model)\.weights"
    r"|run_dir|save\.mirror|resume|init_from|recipe|checkpoint|baseline|annotations|predictions|source|output"
)


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def is_hydras(key: str) -> bool:
    return re.match(r"hydra\b", key) is not None


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def quote_path(override: str) -> str:
    """Hydra's grammar rejects brackets, commas and accents, which paths are full of."""
    key, _, value = override.partition("=")
    if value in ("", "null"):
        return override
    if key_of(override) == "runs":
        return f"{key}={_path_list(_uninterpolated(value))}"
    if not _PATH_KEY.fullmatch(key_of(override)):
        return override
    value = _uninterpolated(value)
    return f"{key}={value if value[0] in _QUOTES or key_of(override) == 'data.sources' else quoted(value)}"


def _path_list(value: str) -> str:
    """From `[a,b]`, `a,b` or one path. A list whose items are quoted is Hydra's to read."""
    if re.search(rf"(^|[\[,])\s*[{_QUOTES}]", value):
        return value
    items = value[1:-1] if value.startswith("[") and value.endswith("]") else value
    return literal([item.strip() for item in items.split(",") if item.strip()])


def literal(value: Any) -> str:
    if isinstance(value, str | Path):
        return quoted(str(value))
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{literal(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(literal, value))}]"
    return "null" if value is None else str(value)


def _uninterpolated(path: str) -> str:
    """Escape each `${` that begins no resolver or setting, as `${oc.env:DATA}` and `${seed}` do."""
    settings = [*Config.model_fields, "checkpoint", "split", "source", "to"]
    meant = rf"\s*([\w.]+:|\.*({'|'.join(settings)})\b)"
    return re.sub(rf"(?<!\\)\$\{{(?!{meant})", r"\\${", path)
