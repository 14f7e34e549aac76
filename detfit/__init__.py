"""Fine-tune detection and instance-segmentation models, with the same result on any number of GPUs.

What this module exports is the Python API. The names load on first use, which keeps the command line quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from detfit.api import evaluate, load, train
    from detfit.commands.predictor import Prediction, Predictor
    from detfit.distributed.metrics import log
    from detfit.errors import DetfitError, StoppedError, UserError
    from detfit.models.backbones import Backbone, check_backbone
    from detfit.models.contract import check_detector
    from detfit.models.detector import Detector
    from detfit.structures import Batch, Instances
    from detfit.training.job import TrainResult

_HOMES = {
    "Backbone": "models.backbones",
    "Batch": "structures",
    "Detector": "models.detector",
    "DetfitError": "errors",
    "Instances": "structures",
    "Prediction": "commands.predictor",
    "Predictor": "commands.predictor",
    "StoppedError": "errors",
    "TrainResult": "training.job",
    "UserError": "errors",
    "check_backbone": "models.backbones",
    "check_detector": "models.contract",
    "evaluate": "api",
    "load": "api",
    "log": "distributed.metrics",
    "train": "api",
}

__all__ = [
    "Backbone",
    "Batch",
    "Detector",
    "DetfitError",
    "Instances",
    "Prediction",
    "Predictor",
    "StoppedError",
    "TrainResult",
    "UserError",
    "check_backbone",
    "check_detector",
    "evaluate",
    "load",
    "log",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'detfit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"detfit.{_HOMES[name]}"), name)
