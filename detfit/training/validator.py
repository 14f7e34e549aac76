"""Runs a validation through Lightning's loop, so that users' callbacks get their hooks."""

from typing import Any

from lightning.pytorch import Callback, Trainer

from detfit.distributed import metrics
from detfit.inference.validation import Validation, ValidationResult
from detfit.training.private import run_validation_loop
from detfit.training.tracking.recorder import show_to_callbacks


class Validator(Callback):
    def __init__(self, validation: Validation) -> None:
        self._validation = validation
        self._results: list[ValidationResult] = []

    def run(self, trainer: Trainer) -> ValidationResult:
        run_validation_loop(trainer)
        return self._results.pop()

    def on_validation_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, *_: Any) -> None:
        self._validation.add(batch, outputs)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        """Within the loop, because callbacks look for the metrics in `on_validation_end`."""
        result = self._validation.finish()
        logged = metrics.merge_over_ranks()  # the loss, and what callbacks have logged
        self._results.append(result := result._replace(metrics=logged | result.metrics))
        show_to_callbacks(trainer, result.metrics)
