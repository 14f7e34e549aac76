"""One Lightning callback times both stacks."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from detfit.training import module
from detfit.training.controller import RunController

WARM_UP_STEPS = 6


class Stopwatch(Callback):
    """Writes the seconds from the end of the warm-up steps to the last step, loading included, and the guards' part."""

    def __init__(self, path: str) -> None:
        self._path, self._guard_seconds, self._mask_regions = Path(path), 0.0, 0

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        module.reduce_step = self._counted(module.reduce_step)
        for guard in (guard for own in trainer.callbacks if isinstance(own, RunController) for guard in own.guards):
            guard.flags, guard.check = self._counted(guard.flags), self._counted(guard.check)
        pl_module.model.roi_heads.mask_head.register_forward_pre_hook(self._count_regions)
        self._first = time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        self._last = time.perf_counter()
        if trainer.global_step == WARM_UP_STEPS:
            self._warm, self._guard_seconds, self._mask_regions = self._last, 0.0, 0

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero:
            figures = {"seconds": self._last - self._warm, "guard_seconds": self._guard_seconds}
            figures |= {"training_seconds": self._last - self._first, "mask_regions": self._mask_regions}
            figures |= {"ap": float(trainer.callback_metrics.get("val/segm_ap", "nan"))}
            self._path.write_text(json.dumps(figures))

    def _count_regions(self, mask_head: Any, inputs: Any) -> None:
        self._mask_regions += len(inputs[0]) * mask_head.training

    def _counted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments)
            self._guard_seconds += time.perf_counter() - start
            return result

        return counted
