"""What follows a step. All ranks take the same branches here, so any of them may hold a collective."""

import math
import signal
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NoReturn

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping

from detfit.config.schema import Config
from detfit.distributed import collectives, metrics
from detfit.distributed.activity import Activity
from detfit.errors import DetfitError, StoppedError, UserError
from detfit.inference.validation import ValidationResult
from detfit.loading.batches import RankBatch
from detfit.loading.step_plan import Timeline
from detfit.messages import listing, logger
from detfit.runs.state import RunState
from detfit.tasks.task import task_of
from detfit.training.guards import Guard, Verdict
from detfit.training.monitor import is_maximised
from detfit.training.step import StepResult
from detfit.training.tracking.checkpointer import Checkpointer
from detfit.training.tracking.recorder import Recorder
from detfit.training.validator import Validator


class RunController(Checkpoint):
    """A `Checkpoint` callback, because Lightning calls those after all others."""

    def __init__(
        self,
        config: Config,
        timeline: Timeline,
        state: RunState,
        recorder: Recorder,
        guards: Sequence[Guard],
        validator: Validator,
        checkpointer: Checkpointer,
        activity: Activity,
    ) -> None:
        self._config, self._timeline, self._state, self._activity = config, timeline, state, activity
        self.recorder, self.guards, self.validator, self.checkpointer = recorder, guards, validator, checkpointer
        self._rest_of_step: Iterator[None] = iter(())
        self.undelivered: list[str] = []  # at the end, a sentence for each place that lacks a part of the run

    def flags(self, item: RankBatch) -> dict[str, bool]:
        """What this rank asks of all ranks, in the step's all-reduce."""
        flags = {name: raised for guard in self.guards for name, raised in guard.flags(item).items()}
        stop = self._activity.stop_signal
        return flags | {"save": self.checkpointer.is_overdue(), "stop": bool(stop), "ctrl-c": stop == signal.SIGINT}

    def after_step(self, trainer: Trainer, result: StepResult | None) -> Iterator[None]:
        """Record, check, validate, save, stop. `result` is None for a resume that starts at a validation.

        This pauses once, at the end of an epoch, while Lightning calls the users' `on_train_epoch_end`: what they log
        there belongs to the epoch, and they may ask for a stop.
        """
        step, epoch, state = trainer.global_step, trainer.current_epoch, self._state
        verdict, save = None, False
        if result is not None:
            self.recorder.add_step(trainer, result)
            verdict = self._check(result)
            save = self.checkpointer.is_due(result) and not state.nonfinite_streak

        ends_epoch = step == self._timeline.first_step(epoch + 1)
        if verdict is None and (ends_epoch or self.validation_is_due(step, epoch)):
            validation = None
            if self.validation_is_due(step, epoch):
                if result is not None and not state.nonfinite_streak:  # so that a failed validation costs no step
                    self.checkpointer.save(trainer, with_report=False)
                validation = self.validator.run(trainer)
                save = not state.nonfinite_streak
            if validation and validation.stop_signal:
                verdict = Verdict(StoppedError("Stopped by a signal.", validation.stop_signal))
            else:
                if ends_epoch:
                    yield
                verdict = self._conclude(trainer, validation, ends_epoch)

        state.stopped_early |= trainer.should_stop and any(map(_has_stopped, trainer.early_stopping_callbacks))
        trainer.should_stop |= state.stopped_early or step == self._config.stop_at_step
        if verdict is not None:
            self._end(trainer, verdict)
        if save or trainer.should_stop or state.epochs_closed == self._config.epochs:
            self.checkpointer.save(trainer)

    def abandon_step(self, trainer: Trainer, flags: Collection[str], failure: DetfitError | None) -> NoReturn:
        """A rank could not do its part. Nothing has changed yet, so the run ends at the step before."""
        error = _stop_among(flags) or next(filter(None, collectives.all_gather(failure)))
        self._end(trainer, Verdict(error, save=trainer.global_step > self.checkpointer.saved.step))

    def validation_is_due(self, step: int, epoch: int) -> bool:
        """After `step` steps, in an epoch that is still open."""
        settings, first, last = self._config.val, *map(self._timeline.first_step, (epoch, epoch + 1))
        if self._config.trainer.limit_val_batches == 0 or step in (first, self._state.validated_step):
            return False
        if settings.every_steps:
            return step % settings.every_steps == 0 or step == self._timeline.total_steps
        return step == last and ((epoch + 1) % settings.every_epochs == 0 or epoch + 1 == self._config.epochs)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        self._rest_of_step = self.after_step(trainer, (outputs or {}).get("result"))
        next(self._rest_of_step, None)

    def on_train_epoch_end(self, *_: Any) -> None:
        next(self._rest_of_step, None)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metrics.take()  # whatever the trial step logged
        is_due = trainer.global_step == 0 and self._state.best_step is None
        if is_due and self._config.val.at_start and self._config.trainer.limit_val_batches != 0:
            self._validate_start(trainer)

    def on_train_end(self, *_: Any) -> None:
        self.undelivered = self._finish(self._config.guards.outage_seconds)

    def _validate_start(self, trainer: Trainer) -> None:
        """The untouched model competes for the best checkpoint, unless only training gives the monitored value."""
        validation = self.validator.run(trainer)
        if validation.stop_signal:
            self._end(trainer, Verdict(StoppedError("Stopped by a signal.", validation.stop_signal), save=False))
        logged = self.recorder.add_validation(0, 0, validation.metrics)
        if self._config.monitor in logged and self._update_best(logged, 0, 0):
            if validation.evaluation is not None:
                self.checkpointer.keep_findings(validation.evaluation, 0)
            self.checkpointer.save(trainer)

    def _end(self, trainer: Trainer, verdict: Verdict) -> NoReturn:
        if verdict.save:
            self.checkpointer.save(trainer)
        for lack in self._finish(logger_outage_seconds=0):
            logger.warning(f"{lack} A resume sends the rest.")
        between = "\n" if "\n" in str(verdict.error) else " "
        verdict.error.args = (f"{verdict.error}{between}{self.checkpointer.where_to_resume(trainer.global_step)}",)
        raise verdict.error

    def _finish(self, logger_outage_seconds: float) -> list[str]:
        """What the logger and the mirror lack. No rank may end the job before rank 0 has written and sent it all."""
        lacking = [self.recorder.finish(logger_outage_seconds), self.checkpointer.finish()]
        return collectives.broadcast([lack for lack in lacking if lack])

    def _check(self, result: StepResult) -> Verdict | None:
        """Of several verdicts, one that forbids saving comes first, and then a signal's."""
        verdicts = [verdict for guard in self.guards if (verdict := guard.check(result))]
        if stop := _stop_among(result.flags):
            verdicts.insert(0, Verdict(stop))
        return min(verdicts, key=lambda verdict: verdict.save, default=None)

    def _conclude(self, trainer: Trainer, validation: ValidationResult | None, ends_epoch: bool) -> Verdict | None:
        """Without its monitored value a validation stays due, so that a corrected resume makes it again."""
        step, epoch, monitor = trainer.global_step, trainer.current_epoch, self._config.monitor
        logged = self.recorder.add_validation(step, epoch, validation.metrics if validation else {})
        if validation is not None:
            if monitor not in logged:
                logged |= self.recorder.step_means(self._timeline.first_step(epoch) + 1)
            if monitor not in logged:
                advice = f"Add val.monitor=NAME to the resume, with one of {listing(logged, 60)}."
                return Verdict(UserError(f"val.monitor={monitor} was not logged. {advice}"))
            if self._update_best(logged, step, epoch) and validation.evaluation is not None:
                self.checkpointer.keep_findings(validation.evaluation, step)
        if ends_epoch:
            self._state.epochs_closed = epoch + 1
        else:
            self._state.validated_step = step
        return None

    def _update_best(self, logged: dict[str, float], step: int, epoch: int) -> bool:
        state, settings, monitor = self._state, self._config.val, self._config.monitor
        score, sign = logged[monitor], 1 if is_maximised(self._config) else -1
        is_best = math.isfinite(score) and (state.best_score is None or sign * score > sign * state.best_score)
        if is_best:
            state.best_score, state.best_step = score, step
        state.last_validation, state.stale_validations = logged, 0 if is_best else state.stale_validations + 1
        headlines = [f"val/{name}" for name in task_of(self._config).headlines]
        shown = {key: f"{key} {logged[key]:.3f}" for key in (*headlines, monitor) if key in logged}
        when = f"epoch {epoch + 1}/{self._config.epochs}"
        if step == 0:
            when = "before training"
        elif settings.every_steps:
            when += f" step {step}"
        line = "  ".join([when, *shown.values()])
        logger.info(f"{line}  (best)" if is_best else line)
        if settings.patience is not None and state.stale_validations >= settings.patience:
            logger.info(f"Stopping early: {monitor} has not improved in {settings.patience} validations.")
            state.stopped_early = True
        return is_best


def _stop_among(flags: Collection[str]) -> StoppedError | None:
    number = signal.SIGINT if "ctrl-c" in flags else signal.SIGTERM
    return StoppedError("Stopped by a signal.", number) if "stop" in flags else None


def _has_stopped(callback: EarlyStopping) -> bool:
    """Only early stopping finishes a run. After any other callback's stop, such as a `Timer`'s, it can be resumed."""
    return callback.stopping_reason.name != "NOT_STOPPED"
