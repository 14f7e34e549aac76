"""Writes metrics.jsonl, and sends the same rows to the logger: one row for each step, and one as an epoch closes."""

import math
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger

from detfit.distributed import collectives, metrics
from detfit.distributed.activity import Activity
from detfit.runs.records import METRICS, SYSTEM, Record, append_rows, metrics_from
from detfit.training.step import StepResult
from detfit.training.tracking.disk import RunDisk
from detfit.training.tracking.feed import LoggerFeed

_FLUSH_EVERY_STEPS = 10


class Recorder:
    """Rows wait on their ranks and are merged every few steps, so a step needs no gather. All ranks call this."""

    def __init__(self, disk: RunDisk, logger: Logger, first_step: int, activity: Activity) -> None:
        self.disk, self.run_dir, self.logger = disk, disk.run_dir, logger
        self._waiting: list[tuple[Record, list[metrics.Entry]]] = []
        self._feed = None if collectives.rank() else LoggerFeed(logger, disk.run_dir, first_step, activity)

    def add_step(self, trainer: Trainer, result: StepResult) -> None:
        row = {"step": result.step, "epoch": trainer.current_epoch, "train/lr": result.lr}
        row |= {"train/skipped": 1} if result.skipped else {"train/grad_norm": result.gradient_norm}
        self._waiting.append((row, metrics.take()))
        show_to_callbacks(trainer, {"train/loss": result.loss})
        if result.step % _FLUSH_EVERY_STEPS == 0:
            self.flush()

    def add_event(self, step: int, event: str, **details: Any) -> None:
        """Add to system.jsonl, which holds what depends on the machine and so stays out of metrics.jsonl."""
        if collectives.rank() == 0:
            self.disk.write(partial(append_rows, self.run_dir / SYSTEM, [{"event": event, "step": step, **details}]))

    def add_validation(self, step: int, epoch: int, validated: dict[str, float]) -> dict[str, float]:
        """Also for the end of an epoch without one. Returns `validated` and what was logged since the last step."""
        logged = metrics.merge_over_ranks() | validated
        if logged:
            self._waiting.append(({"step": step, "epoch": epoch} | logged, []))
        self.flush()
        return logged

    def step_means(self, first_step: int) -> dict[str, float]:
        """Each name's mean over the steps from `first_step` on. From the file, so that a resume finds the same."""
        rows = metrics_from(self.run_dir, first_step) if collectives.rank() == 0 else []
        entries = [(key, value, 1.0) for row in rows for key, value in row.items() if key not in ("step", "epoch")]
        return collectives.broadcast(metrics.merge([list(entries)]))

    def flush(self, sync: bool = False) -> None:
        """`sync` is for before a checkpoint, which must not reach the disk ahead of its rows."""
        by_rank = collectives.gather(metrics.to_host([entries for _, entries in self._waiting]))
        if self._feed:
            merged = [row | metrics.merge(entries) for (row, _), *entries in zip(self._waiting, *by_rank, strict=True)]
            rows = [{key: value for key, value in row.items() if math.isfinite(value)} for row in merged]
            self.disk.write(partial(append_rows, self.run_dir / METRICS, rows, sync))
            self._feed.send(rows)
            if sync:
                self._feed.save()
        self._waiting.clear()

    def finish(self, outage_seconds: float) -> str | None:
        """Returns what the logger lacks, if anything."""
        self.flush()
        return self._feed.finish(outage_seconds) if self._feed else None


def show_to_callbacks(trainer: Trainer, values: dict[str, float]) -> None:
    trainer.callback_metrics.update({name: torch.tensor(value) for name, value in values.items()})
