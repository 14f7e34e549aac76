"""What follows a step and an epoch, in order: record, pick the best, save, stop. All ranks take the same branches."""

import math
import time
from typing import Any, NoReturn

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from detfit.distributed import metrics
from detfit.distributed.activity import activity
from detfit.errors import DetfitError, StoppedError, UserError
from detfit.messages import listing, logger
from detfit.training.checkpoints import CheckpointFolder, cannot_save
from detfit.training.job import how_to_resume, monitored_key
from detfit.training.module import DetectionModule
from detfit.training.recorder import Recorder, record_event, show_to_callbacks
from detfit.training.reporting import keep_findings, write_report

_NEVER = 2**62


class Conductor(Checkpoint):
    """A `Checkpoint` callback, because Lightning calls those after all others."""

    def __init__(self, module: DetectionModule) -> None:
        self._module, self._job, self._config, self._state = module, module.job, module.config, module.state
        self._recorder = Recorder(module.job)
        self._checkpoints = CheckpointFolder(module.job.run_dir)
        self._saved_at = time.monotonic()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._recorder.start(trainer)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        activity.step = trainer.global_step + 1
        minutes = self._config.save.every_minutes
        self._module.votes.save = minutes is not None and time.monotonic() - self._saved_at > 60 * minutes

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        outcome, config, step = self._module.outcome, self._config, trainer.global_step
        epochs = trainer.current_epoch + 1
        validates = self._at_epoch_end(trainer) and (epochs % config.val.every_epochs == 0 or epochs == config.epochs)
        trainer.check_val_every_n_epoch = 1 if validates else _NEVER
        if outcome is None:
            metrics.take()
            return
        self._recorder.add_step(trainer, outcome)
        show_to_callbacks(trainer, {"train/loss": outcome.agreement.loss})
        if self._state.nonfinite_streak >= config.guards.max_nonfinite_steps and outcome.diverged:
            self._recorder.flush(trainer)
            raise self._divergence(trainer)
        if outcome.agreement.stop_signal:
            self._stop_for_signal(trainer, outcome.agreement.stop_signal)
        if self._module.abort is not None:
            self._save(trainer)
            raise type(self._module.abort)(f"{self._module.abort}\n{self._how_to_resume(trainer)}")
        periodic = outcome.agreement.votes.save or (config.save.every_steps and step % config.save.every_steps == 0)
        if periodic and not self._state.nonfinite_streak:
            self._save(trainer)
        if step == config.stop_at_step:
            trainer.should_stop = True

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._module.abandoned_by:
            self._stop_for_signal(trainer, self._module.abandoned_by)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Also called when a run stops within an epoch."""
        figures, self._module.figures = self._module.figures, None
        if trainer.should_stop and trainer.global_step != self._config.stop_at_step:  # a user's callback asked
            self._state.stopped_early = True
        if self._at_epoch_end(trainer):
            logged = self._recorder.close_epoch(trainer, figures or {})
            self._state.epochs_closed = trainer.current_epoch + 1
            if figures is not None:
                self._judge(trainer, logged)
        if (
            trainer.should_stop
            or (figures is not None and not self._state.nonfinite_streak)
            or self._state.epochs_closed == self._config.epochs
        ):
            self._save(trainer)
        if self._module.abort is not None:
            raise self._module.abort

    def _at_epoch_end(self, trainer: Trainer) -> bool:
        return trainer.global_step == self._job.timeline.first_step(trainer.current_epoch + 1)

    def _judge(self, trainer: Trainer, logged: dict[str, float]) -> None:
        state, settings, monitor = self._state, self._config.val, monitored_key(self._config)
        state.last_validation = logged
        score = logged.get(monitor, math.nan)
        if monitor not in logged:
            self._module.abort = UserError(f"val.monitor={monitor} was not logged. Choose from {listing(logged, 30)}.")
            return
        sign = 1 if settings.mode == "max" else -1
        is_best = math.isfinite(score) and (state.best_score is None or sign * score > sign * state.best_score)
        if is_best:
            state.best_score, state.best_step = score, trainer.global_step
        evaluation, self._module.evaluation = self._module.evaluation, None
        if is_best and evaluation is not None:
            with activity.during("saving", patient=True):
                keep_findings(self._job, evaluation, trainer.global_step)
        state.stale_validations = 0 if is_best else state.stale_validations + 1
        shown = dict.fromkeys(key for key in ("val/bbox_ap", "val/segm_ap", monitor) if key in logged)
        summary = "  ".join(f"{key} {logged[key]:.3f}" for key in shown)
        logger.info(f"epoch {state.epochs_closed}/{self._config.epochs}  {summary}{'  (best)' * is_best}")
        if settings.patience is not None and state.stale_validations >= settings.patience:
            logger.info(f"Stopping early: {monitor} has not improved in {settings.patience} validations.")
            state.stopped_early = trainer.should_stop = True

    def _save(self, trainer: Trainer) -> None:
        step = trainer.global_step
        self._recorder.flush(trainer, sync=True)
        with activity.during("saving", patient=True):
            trainer.save_checkpoint(path := self._checkpoints.for_step(step))
            try:
                if trainer.is_global_zero:
                    self._checkpoints.publish(path, self._state.best_step == step, self._config.save.keep)
            except OSError as error:
                raise cannot_save(self._checkpoints.path, error) from error
            record_event(self._job, trainer, "time", seconds={k: round(v, 3) for k, v in activity.seconds.items()})
            if trainer.is_global_zero:
                write_report(self._job, self._state, step)
        trainer.strategy.barrier()  # no rank may end the job while rank 0 is writing
        self._saved_at = time.monotonic()

    def _stop_for_signal(self, trainer: Trainer, number: int) -> NoReturn:
        self._save(trainer)
        raise StoppedError(f"Stopped by a signal. {self._how_to_resume(trainer)}", number)

    def _how_to_resume(self, trainer: Trainer) -> str:
        return how_to_resume(self._job.run_dir, trainer.global_step)

    def _divergence(self, trainer: Trainer) -> DetfitError:
        trainer.strategy.barrier()
        saved = self._checkpoints.files()
        return DetfitError(
            f"The loss or its gradient was not finite in {self._state.nonfinite_streak} steps in a row, up to step "
            f"{trainer.global_step}. Check the images named above, or start again with a lower optim.lr. "
            + (f"The last good checkpoint is {saved[0]}." if saved else "No checkpoint had been saved.")
        )
