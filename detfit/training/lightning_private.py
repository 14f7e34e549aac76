"""Every use of Lightning's private API. tests/training/test_lightning_private.py fails when one of them changes."""

from lightning.pytorch import Trainer


def seek(trainer: Trainer, step: int, epoch: int) -> None:
    """Make `global_step` and `current_epoch` start from these values. Lightning offers no setter for either."""
    trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = step
    trainer.fit_loop.epoch_loop._batches_that_stepped = step  # the step that callbacks give to loggers
    trainer.fit_loop.epoch_progress.increment_by(epoch)


def leave_signals_alone(trainer: Trainer) -> None:
    """Switch off Lightning's SIGTERM handling.

    Its handler broadcasts from wherever the signal lands, which deadlocks against the collective in progress, and it
    polls for the signal with one more broadcast and host read before every step.
    """
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]


def validate_on_request_only(trainer: Trainer) -> None:
    """Lightning's own schedule cannot add the last epoch to every Nth, or leave a validation out for a signal."""
    trainer.fit_loop.epoch_loop._should_check_val_fx = lambda data_fetcher: False  # type: ignore[method-assign]


def run_validation_loop(trainer: Trainer) -> None:
    """As the training loop does it."""
    trainer.validating, position = True, trainer._logger_connector._first_loop_iter
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training, trainer._logger_connector._first_loop_iter = True, position
