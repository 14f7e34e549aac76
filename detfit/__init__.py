"""Fine-tune detection and segmentation models, with the same result on any number of GPUs.

What this module exports is the Python API. The names load on first use, which keeps the command line quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

from detfit.garbage import collector_paused

if TYPE_CHECKING:
    from detfit.api import evaluate, load, train
    from detfit.distributed.metrics import log
    from detfit.errors import DetfitError, StoppedError, UserError
    from detfit.models.backbones import Backbone, check_backbone
    from detfit.models.contract import check_detector
    from detfit.models.detector import Detector
    from detfit.models.segmenter.model import Segmenter
    from detfit.runs.state import TrainResult
    from detfit.runtime.predictor import Predictor
    from detfit.structures.batches import Batch, Instances
    from detfit.tasks.prediction import Prediction

__version__ = "0.2.0"

_EXPORTS = {
    "api": ("evaluate", "load", "train"),
    "distributed.metrics": ("log",),
    "errors": ("DetfitError", "StoppedError", "UserError"),
    "models.backbones": ("Backbone", "check_backbone"),
    "models.contract": ("check_detector",),
    "models.detector": ("Detector",),
    "models.segmenter.model": ("Segmenter",),
    "runs.state": ("TrainResult",),
    "runtime.predictor": ("Predictor",),
    "structures.batches": ("Batch", "Instances"),
    "tasks.prediction": ("Prediction",),
}

__all__ = [
    "Backbone", "Batch", "Detector", "DetfitError", "Instances", "Prediction", "Predictor", "Segmenter",
    "StoppedError", "TrainResult", "UserError", "check_backbone", "check_detector", "evaluate", "load", "log",
    "train",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS.items():
        if name in names:
            with collector_paused():
                return getattr(importlib.import_module(f"detfit.{module}"), name)
    raise AttributeError(f"module 'detfit' has no attribute {name!r}")
