"""Fine-tune detection and instance-segmentation models, with the same result on any number of GPUs.

What this module exports is the Python API. The names load on first use, which keeps the command line quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from detfit.distributed.metrics import log
    from detfit.errors import DetfitError, StoppedError, UserError
    from detfit.models.backbones import Backbone, check_backbone
    from detfit.models.contract import check_detector
    from detfit.models.detector import Detector
    from detfit.structures import Batch, Instances

_HOMES = {
    "Backbone": "models.backbones",
    "Batch": "structures",
    "Detector": "models.detector",
    "DetfitError": "errors",
    "Instances": "structures",
    "StoppedError": "errors",
    "UserError": "errors",
    "check_backbone": "models.backbones",
    "check_detector": "models.contract",
    "log": "distributed.metrics",
}

__all__ = [
    "Backbone",
    "Batch",
    "Detector",
    "DetfitError",
    "Instances",
    "StoppedError",
    "UserError",
    "check_backbone",
    "check_detector",
    "log",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'detfit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"detfit.{_HOMES[name]}"), name)
