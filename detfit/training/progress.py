"""One progress bar for the whole run, with the loss and the time left."""

import math
from typing import Any

from lightning.pytorch import Callback, Trainer
from tqdm import tqdm

from detfit.messages import progress_bar
from detfit.training.module import DetectionModule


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

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()
