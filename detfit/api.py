"""The commands as functions, for scripts and notebooks."""

from pathlib import Path
from typing import Any

import torch

from detfit.commands import evaluate as evaluate_command
from detfit.commands import train as train_command
from detfit.config.commands import request_for
from detfit.config.compose import as_override
from detfit.inference.predictor import Predictor
from detfit.inference.stored import open_model
from detfit.runs.state import TrainResult


def train(
    *overrides: str,
    experiment: str | None = None,
    data: str | Path | None = None,
    config_dir: str | Path | None = None,
    **settings: Any,
) -> TrainResult:
    """`detfit train`. The ranks are separate processes; the calling script needs no `__main__` guard.

    Args:
        overrides: As on the command line: `"optim.lr=1e-3"`.
        data: Short for `data.root`.
        settings: Further keys. A dict sets those of a section: `epochs=3, trainer={"devices": 2}`.
    """
    chosen = [f"+experiment={experiment}"] if experiment else []
    return train_command.run(request_for("train", [*chosen, *_overrides(overrides, data, settings)], config_dir))


def evaluate(
    *overrides: str, data: str | Path | None = None, config_dir: str | Path | None = None, **settings: Any
) -> dict[str, Any]:
    """`detfit eval`, with arguments as for `train`: `evaluate(checkpoint=path, split="test")`. Returns metrics.json."""
    return evaluate_command.run(request_for("eval", _overrides(overrides, data, settings), config_dir))


def load(
    path: str | Path,
    *,
    device: str | torch.device | None = None,
    trust_code: bool = False,
    config_dir: str | Path | None = None,
) -> Predictor:
    """Open a checkpoint, a run folder's best, or exported weights. `device` defaults to the GPU, if there is one."""
    overrides = as_override("checkpoint", path) + as_override("trust_code", trust_code)
    stored = open_model(request_for("predict", overrides, config_dir), "predict")
    return Predictor(stored, torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu")))


def _overrides(overrides: tuple[str, ...], data: Any, settings: dict[str, Any]) -> list[str]:
    if data is not None:
        settings = settings | {"data": data if isinstance(data, dict) else {"root": data}}
    return [*overrides, *(override for key, value in settings.items() for override in as_override(key, value))]
