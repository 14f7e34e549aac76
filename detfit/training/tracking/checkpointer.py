"""Saving a run: its records, a checkpoint, and the report."""

import json
import time
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

from lightning.pytorch import Callback, Trainer

from detfit.config.schema import Save
from detfit.datasets.dataset import Dataset
from detfit.distributed import collectives
from detfit.distributed.activity import Activity
from detfit.loading.step_plan import Timeline
from detfit.report.page import never_fatal, write_page
from detfit.runs.checkpoints import LAST, CheckpointFolder
from detfit.runs.folder import FINDINGS, how_to_resume
from detfit.runs.records import SYSTEM, read_rows, sampled_metrics
from detfit.runs.state import Position, RunState
from detfit.storage import write_json
from detfit.tasks.evaluation import Evaluation
from detfit.tasks.task import sections_of
from detfit.training.step import StepResult
from detfit.training.tracking.recorder import Recorder
from detfit.training.tracking.uploader import Uploader

_CHARTED_STEPS = 3000  # a point of a curve is then the mean of about ten


@dataclass(eq=False)
class Checkpointer(Callback):
    settings: Save
    description: dict[str, Any]
    timeline: Timeline
    state: RunState
    dataset: Dataset
    recorder: Recorder
    activity: Activity
    saved: Position  # of the last checkpoint, or of the start
    uploader: Uploader | None  # on rank 0
    _saved_at: float = field(default_factory=time.monotonic)

    def is_overdue(self) -> bool:
        """By this rank's clock, so it counts only once it has come back as a flag."""
        minutes = self.settings.every_minutes
        return minutes is not None and time.monotonic() - self._saved_at > 60 * minutes

    def is_due(self, result: StepResult) -> bool:
        every = self.settings.every_steps
        return "save" in result.flags or (every is not None and result.step % every == 0)

    def save(self, trainer: Trainer, with_report: bool = True) -> None:
        step, folder = trainer.global_step, CheckpointFolder(self.recorder.run_dir)
        position = self.state.position(step)
        self.recorder.flush(sync=True)
        with self.activity.during("saving", writing=True):
            trainer.save_checkpoint(path := folder.for_step(step))
        if trainer.is_global_zero:
            with self.activity.during("saving", long_call=True):
                is_best = self.state.best_step == step
                self.recorder.disk.write(partial(folder.publish, path, is_best, self.settings.keep))
                seconds = {phase: round(total, 3) for phase, total in self.activity.seconds.items()}
                self.recorder.add_event(step, "time", seconds=seconds)
                if with_report:
                    self._write_report(step)
        if self.uploader:
            self.uploader.add(position)
        collectives.barrier()  # no rank may end the job while rank 0 is writing
        self.saved, self._saved_at = position, time.monotonic()

    def finish(self) -> str | None:
        """Returns what the mirror lacks, if anything."""
        return self.uploader.finish() if self.uploader else None

    def on_train_start(self, *_: Any) -> None:
        if self.uploader and self.saved.step:  # the last start may have ended before the mirror had it all
            self.uploader.catch_up(self.saved)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["detfit"] = self.description | {"state": asdict(self.state)}

    def where_to_resume(self, step: int) -> str:
        if not self.saved.step:
            return "No checkpoint had been saved."
        if self.saved.step == step:
            return how_to_resume(self.recorder.run_dir, step)
        return f"The last checkpoint is {CheckpointFolder(self.recorder.run_dir).path / LAST}."

    def keep_findings(self, evaluation: Evaluation, step: int) -> None:
        with self.activity.during("saving", long_call=True), never_fatal():
            found = evaluation.findings(self.dataset, "val") | {"step": step}
            write_json(self.recorder.run_dir / FINDINGS, found, indent=None)

    def _write_report(self, step: int) -> None:
        folder, state, timeline = self.recorder.run_dir, self.state, self.timeline
        status = f"Step {step} of {timeline.total_steps}; {state.epochs_closed} of {timeline.epochs} epochs done."
        if state.stopped_early:
            status += " Stopped early."
        if state.best_step == 0 and state.stale_validations:
            status += " Training has not improved on the model that it started from."
        with never_fatal():
            found = sections_of(json.loads((folder / FINDINGS).read_bytes())) if (folder / FINDINGS).exists() else None
            rows = sampled_metrics(folder, _CHARTED_STEPS), read_rows(folder / SYSTEM)
            write_page(folder, status, found, self.dataset.problems.rows(), *rows)
