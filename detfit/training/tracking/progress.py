"""One progress bar for the whole run, with the loss and the time left."""

import math
from typing import Any

from lightning.pytorch import Callback, Trainer

from detfit.messages import progress_bar


class Progress(Callback):
    def __init__(self, total_steps: int) -> None:
        self._total_steps, self._loss = total_steps, math.nan
        self._bar = progress_bar("train", total_steps, "step", shown=False)

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        self._bar = progress_bar("train", self._total_steps, "step", trainer.global_step, trainer.is_global_zero)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, *_: Any) -> None:
        if outputs:
            if math.isfinite(loss := outputs["result"].loss):
                self._loss = loss if math.isnan(self._loss) else 0.9 * self._loss + 0.1 * loss
            epoch = f"epoch {trainer.current_epoch + 1}/{trainer.max_epochs}"
            self._bar.set_postfix_str(f"{epoch}, loss {self._loss:.3f}", refresh=False)
            self._bar.update()

    def on_train_end(self, *_: Any) -> None:
        self._bar.close()

    def on_exception(self, *_: Any) -> None:
        self._bar.close()
