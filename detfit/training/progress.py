"""One progress bar for the whole run, with the loss and the time left."""

import math
import sys
from typing import Any

from lightning.pytorch import Callback, Trainer
from tqdm import tqdm

from detfit.training.module import DetectionModule

_SECONDS_BETWEEN_LINES_IN_A_LOG = 15


def progress_bar(description: str, total: int, unit: str, initial: int = 0, shown: bool = True) -> tqdm:
    interval = 0.2 if sys.stderr.isatty() else _SECONDS_BETWEEN_LINES_IN_A_LOG
    return tqdm(
        desc=description, total=total, initial=initial, unit=unit, disable=not shown,
        mininterval=interval, maxinterval=math.inf, smoothing=0.05, dynamic_ncols=True,
    )  # fmt: skip


class Progress(Callback):
    def __init__(self, module: DetectionModule) -> None:
        self._module, self._loss = module, math.nan
        self._bar: tqdm | None = None

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        self._bar = progress_bar(
            "train", self._module.job.timeline.total_steps, "step", trainer.global_step, trainer.is_global_zero
        )

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        outcome = self._module.outcome
        if self._bar is None or outcome is None:
            return
        if math.isfinite(loss := outcome.agreement.loss):
            self._loss = loss if math.isnan(self._loss) else 0.9 * self._loss + 0.1 * loss
        self._bar.set_postfix_str(
            f"epoch {trainer.current_epoch + 1}/{trainer.max_epochs}, loss {self._loss:.3f}", refresh=False
        )
        self._bar.update()

    def on_train_end(self, *_: Any) -> None:
        if self._bar is not None:
            self._bar.close()

    on_exception = on_train_end
