"""The private API of Lightning's loops that detfit's own trainer uses. tests/lightning/ fails when it changes."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from lightning.pytorch import Trainer

from detfit.patching import replaced


def seek(trainer: Trainer, step: int, epoch: int) -> None:
    """Make `global_step` and `current_epoch` start from these values. Lightning offers no setter for either."""
    trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = step
    trainer.fit_loop.epoch_loop._batches_that_stepped = step  # the step that callbacks give to loggers
    trainer.fit_loop.epoch_progress.increment_by(epoch)


def validation_on_request_only(trainer: Trainer) -> AbstractContextManager[Any]:
    """Lightning's own schedule cannot add the last epoch to every Nth, or leave a validation out for a signal."""
    return replaced(trainer.fit_loop.epoch_loop, _should_check_val_fx=lambda data_fetcher: False)


def run_validation_loop(trainer: Trainer) -> None:
    """As the training loop does it, but in inference mode, which Lightning keeps for `validate` on NCCL."""
    trainer.validating, position = True, trainer._logger_connector._first_loop_iter
    with torch.inference_mode():
        trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training, trainer._logger_connector._first_loop_iter = True, position
