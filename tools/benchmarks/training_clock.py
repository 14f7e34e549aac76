"""One Lightning callback times both sides of the semantic benchmark."""

import json
import time
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer


class TrainingClock(Callback):
    """Writes the final mIoU, and the time from the first step to the last, loading included.

    On a CPU that is the process's CPU time, which other work on the machine hardly changes.
    """

    def __init__(self, path: str) -> None:
        self._path = Path(path)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._clock = time.process_time if pl_module.device.type == "cpu" else time.perf_counter
        self._first = self._clock()

    def on_train_batch_end(self, *_: Any) -> None:
        self._last = self._clock()

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        figures = {"seconds": self._last - self._first, "miou": float(trainer.callback_metrics["val/miou"])}
        self._path.write_text(json.dumps(figures))
