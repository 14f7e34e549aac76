"""From plain values to a checked config, with one readable message for all that is wrong."""

import difflib
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from detfit.config.schema import Config
from detfit.errors import UserError

DATA_PARALLEL_REFUSAL = (
    "DataParallel is not supported: it splits tensors along their first axis, which separates images from their "
    "boxes, and cannot gather the empty tensors of an image without objects. Remove it and set trainer.devices=N; "
    "detfit always runs DistributedDataParallel."
)

_ADVICE = {
    "trainer.strategy": DATA_PARALLEL_REFUSAL,
    "trainer.max_epochs": "Set epochs.",
    "trainer.max_steps": "Set epochs, or stop_at_step.",
    "trainer.accumulate_grad_batches": "Set batch_size to the whole step and micro_batch_size to what fits in memory.",
    "trainer.gradient_clip_val": "Set optim.clip_norm.",
}


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested dicts as {dotted key: value}. Lists and empty dicts are values."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, dict) and value else {f"{prefix}{name}": value}
    return flat


def unknown_key(key: str, known: list[str]) -> str:
    if key in _ADVICE:
        return f"{key} is not a setting. {_ADVICE[key]}"
    same_name = [name for name in known if name.endswith("." + key.rpartition(".")[2]) and name != key]
    close = difflib.get_close_matches(key, [name for name in known if name != key], n=1, cutoff=0.75) or same_name
    remedy = f"Did you mean {close[0]}?" if close else "Add --cfg to the command, without it, to list the settings."
    return f"{key} is not a setting. {remedy}"


def check(values: Mapping[str, Any]) -> Config:
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        raise UserError(_explain(error, values)) from None


def _explain(error: ValidationError, values: Mapping[str, Any]) -> str:
    lines: list[str] = []
    expectations: dict[str, list[str]] = {}
    for fault in error.errors():
        key, value = _locate(fault["loc"], values)
        if fault["type"] == "extra_forbidden":
            lines.append(unknown_key(key, list(flatten(values))))
        elif fault["type"] == "missing":
            lines.append(f"{key}.{fault['loc'][-1]}".lstrip(".") + " is missing. Give it a value.")
        elif fault["type"] == "value_error":
            lines.append(fault["msg"].removeprefix("Value error, ") + ".")
        else:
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
