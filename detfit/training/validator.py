"""Runs a validation through Lightning's loop, so that users' callbacks get their hooks."""

from typing import Any

from lightning.pytorch import Callback, Trainer

from detfit.inference.validation import Validation, ValidationResult
from detfit.lightning.private import run_validation_loop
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
        self._results.append(result := self._validation.finish())
        show_to_callbacks(trainer, result.metrics)
