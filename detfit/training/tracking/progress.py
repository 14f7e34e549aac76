"""One progress bar for the whole run, with the loss and the time left."""

import math
import time
from typing import Any

from lightning.pytorch import Callback, Trainer

from detfit.messages import logger, progress_bar

_WARM_UP_STEPS = 3
_SECONDS_TO_ESTIMATE = 10


class Progress(Callback):
    def __init__(self, total_steps: int) -> None:
        self._total_steps, self._loss = total_steps, math.nan
        self._bar = progress_bar("train", total_steps, "step", shown=False)
        self._steps, self._warm_at, self._has_estimated = 0, 0.0, False

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        self._bar = progress_bar("train", self._total_steps, "step", trainer.global_step, trainer.is_global_zero)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, *_: Any) -> None:
        if outputs:
            if math.isfinite(loss := outputs["result"].loss):
                self._loss = loss if math.isnan(self._loss) else 0.9 * self._loss + 0.1 * loss
            epoch = f"epoch {trainer.current_epoch + 1}/{trainer.max_epochs}"
            self._bar.set_postfix_str(f"{epoch}, loss {self._loss:.3f}", refresh=False)
            self._bar.update()
            if trainer.is_global_zero and not self._has_estimated:
                self._estimate(self._total_steps - trainer.global_step)

    def _estimate(self, steps_left: int) -> None:
        self._steps += 1
        if self._steps <= _WARM_UP_STEPS:
            self._warm_at = time.monotonic()
        elif (seconds := time.monotonic() - self._warm_at) > _SECONDS_TO_ESTIMATE:
            self._has_estimated, minutes = True, seconds / (self._steps - _WARM_UP_STEPS) * steps_left / 60
            left = f"{minutes / 60:.1f} hours" if minutes > 120 else f"{math.ceil(minutes)} min"
            logger.info(f"Expect about {left} more for the {steps_left} steps that are left, plus validation.")

    def on_train_end(self, *_: Any) -> None:
        self._bar.close()

    def on_exception(self, *_: Any) -> None:
        self._bar.close()
