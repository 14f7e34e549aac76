"""The commands as functions, for scripts and notebooks."""

from contextlib import AbstractContextManager
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from detfit.commands import evaluate as evaluate_command
from detfit.commands import predict as predict_command
from detfit.commands import request_for
from detfit.commands import train as train_command
from detfit.config.checking import check_as
from detfit.config.objects import overrides_for
from detfit.inference.runner import runner_for
from detfit.inference.stored import open_model
from detfit.runs.state import TrainResult
from detfit.runtime.predictor import Predictor


def train(
    *overrides: str,
    experiment: str | None = None,
    data: Any = None,
    config_dir: str | Path | None = None,
    **settings: Any,
) -> TrainResult:
    """`detfit train`. The ranks are separate processes; the calling script needs no `__main__` guard.

    Args:
        overrides: As on the command line: `"optim.lr=1e-3"`.
        data: A folder for `data.root`, a dataset to train on, or the keys of the section: `{"train": A, "val": B}`.
        settings: Further keys. A dict sets those of a section: `epochs=3, trainer={"devices": 2}`. Wherever the config
            takes a `_target_`, a class, function or object does too. Each rank gets its own copy of it.
    """
    chosen = [f"+experiment={experiment}"] if experiment else []
    with _overrides(data, settings) as more:
        return train_command.run(request_for("train", [*chosen, *overrides, *more], config_dir))


def evaluate(
    *overrides: str, data: Any = None, config_dir: str | Path | None = None, **settings: Any
) -> dict[str, Any]:
    """`detfit eval`, with arguments as for `train`: `evaluate(checkpoint=path, split="test")`. Returns metrics.json."""
    with _overrides(data, settings) as more:
        return evaluate_command.run(request_for("eval", [*overrides, *more], config_dir))


def load(
    path: str | Path,
    *,
    device: str | torch.device | None = None,
    trust_code: bool = False,
    config_dir: str | Path | None = None,
    **settings: Any,
) -> Predictor:
    """Open a checkpoint, a run folder's best, or an export. `device` defaults to the GPU, if there is one.

    `settings` are as for `train`. They give a `model` or `backbone` again that the run got as an object.
    """
    with overrides_for({"checkpoint": path, "trust_code": trust_code} | settings) as overrides:
        request = request_for("predict", overrides, config_dir)
        keys = check_as(predict_command.Keys, request.command_values)
        stored = open_model(request, "predict", keys.checkpoint, keys.threshold)
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        return Predictor(runner_for(stored, chosen, stored.config.pass_size))


def _overrides(data: Any, settings: dict[str, Any]) -> AbstractContextManager[list[str]]:
    if data is not None and not isinstance(data, dict):
        data = {"root" if isinstance(data, str | PathLike) else "train": data}
    return overrides_for(settings if data is None else settings | {"data": data})
