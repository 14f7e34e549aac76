"""From plain values to a checked config, with one readable message for all that is wrong."""

import difflib
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from detfit.config.fields import Section
from detfit.config.schema import Config
from detfit.errors import UserError

S = TypeVar("S", bound=Section)

DATA_PARALLEL_REFUSAL = (
    "DataParallel is not supported: it splits tensors along their first axis, which separates images from their "
    "boxes, and cannot gather the empty tensors of an image without objects. Remove it and set trainer.devices=N; "
    "detfit always runs DistributedDataParallel."
)

_ADVICE = {
    "trainer.strategy": "Remove it and set trainer.devices=N: detfit always runs DDP, with the whole model on each "
    "GPU. If that does not fit, lower micro_batch_size or set gradient_checkpointing=true.",
    "trainer.max_epochs": "Set epochs.",
    "trainer.max_steps": "Set epochs, or stop_at_step.",
    "trainer.accumulate_grad_batches": "Set batch_size to the whole step and micro_batch_size to what fits in memory.",
    "trainer.gradient_clip_val": "Set optim.clip_norm.",
    "trainer.val_check_interval": "Set val.every_steps.",
    "trainer.check_val_every_n_epoch": "Set val.every_epochs.",
    "trainer.deterministic": "Set exact=true.",
    "trainer.sync_batchnorm": "Remove it. BatchNorm is frozen, or with batch_norm=live uses each pass's own images.",
}


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested dicts as {dotted key: value}. Lists and empty dicts are values."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, dict) and value else {f"{prefix}{name}": value}
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, name = key.split(".")
        section = nested
        for parent in parents:
            if not isinstance(section.get(parent), dict):
                section[parent] = {}
            section = section[parent]
        if value != {} or not section.get(name):  # an empty dict leaves what was set inside it
            section[name] = {} if value == {} else value
    return nested


def unknown_key(key: str, value: object, known: list[str]) -> str:
    if key in _ADVICE:
        is_data_parallel = key == "trainer.strategy" and str(value).lower() in ("dp", "dataparallel")
        return f"{key} is not a setting. {DATA_PARALLEL_REFUSAL if is_data_parallel else _ADVICE[key]}"
    (section, _, name), known = key.rpartition("."), [other for other in known if other != key]
    close = (
        difflib.get_close_matches(key, known, n=3, cutoff=0.8 if section else 0.75)
        or [other for other in known if other.endswith(f".{name}")]
        or difflib.get_close_matches(key, [other for other in known if other.startswith(f"{section}.")], n=3, cutoff=0)
    )
    remedy = f"Did you mean {' or '.join(close)}?" if close else "Run it without that and with --cfg to list them all."
    return f"{key} is not a setting. {remedy}"


def check(values: Mapping[str, Any]) -> Config:
    return check_as(Config, values)


def check_as(schema: type[S], values: Mapping[str, Any]) -> S:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        raise UserError(_explain(error, values)) from None


def missing_keys(values: Mapping[str, Any]) -> list[str]:
    try:
        Config.model_validate(values)
    except ValidationError as error:
        return _missing(error, values)
    return []


def _missing(error: ValidationError, values: Mapping[str, Any]) -> list[str]:
    faults = [fault["loc"] for fault in error.errors() if fault["type"] == "missing"]
    return [f"{_locate(path, values)[0]}.{path[-1]}".lstrip(".") for path in faults]


def _explain(error: ValidationError, values: Mapping[str, Any]) -> str:
    lines = [f"{key} is missing. Give it a value." for key in _missing(error, values)]
    expectations: dict[str, list[str]] = {}
    for fault in error.errors():
        key, value = _locate(fault["loc"], values)
        if fault["type"] == "extra_forbidden":
            lines.append(unknown_key(key, value, list(flatten(values))))
        elif fault["type"] == "value_error":
            message = fault["msg"].removeprefix("Value error, ")
            lines.append(f"{key}={message}." if isinstance(value, str) else f"{message}.")
        elif fault["type"] != "missing":
            setting = key if isinstance(value, dict) else f"{key}={value!r}"
            expectations.setdefault(setting, []).append(fault["msg"].replace("Input should", "it should"))
    lines += [f"{setting} is not valid: {', or '.join(options)}." for setting, options in expectations.items()]
    return "\n".join(lines)


def _locate(path: tuple[int | str, ...], values: Any) -> tuple[str, Any]:
    """Follow pydantic's error path through the values, skipping the names that it gives to union members."""
    names = []
    for step in path:
        in_list = isinstance(values, list) and isinstance(step, int) and step < len(values)
        if in_list or (isinstance(values, dict) and step in values):
            names.append(str(step))
            values = values[step]
    return ".".join(names), values
