"""Writes metrics.jsonl, and sends the same rows to the loggers: one row for each step, and one as an epoch closes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger, TensorBoardLogger

from detfit.distributed import collectives, metrics
from detfit.distributed.metrics import Entry
from detfit.training.agreement import StepOutcome
from detfit.training.job import Job
from detfit.training.records import METRICS, SYSTEM, append_rows, metrics_from
from detfit.training.trackers import write_csv

_FLUSH_EVERY_STEPS = 10


class Recorder:
    """Rows wait on their ranks and are merged every few steps, so a step needs no gather. All ranks call this."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._waiting: list[tuple[dict[str, Any], list[Entry]]] = []

    def start(self, trainer: Trainer) -> None:
        metrics.take()
        if trainer.is_global_zero and self._job.first_step:
            boards = [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]
            self._send(boards, metrics_from(self._job.run_dir, self._job.first_step))  # it has just purged these

    def add_step(self, trainer: Trainer, outcome: StepOutcome) -> None:
        row = {"step": trainer.global_step, "epoch": trainer.current_epoch, "train/lr": outcome.lr}
        finite = outcome.agreement.finite
        row |= {"train/grad_norm": outcome.agreement.gradient_norm} if finite else {"train/skipped": 1}
        self._waiting.append((row, metrics.take()))
        if trainer.global_step % _FLUSH_EVERY_STEPS == 0:
            self.flush(trainer)

    def close_epoch(self, trainer: Trainer, figures: dict[str, float]) -> dict[str, float]:
        """Returns the figures together with whatever was logged since the last step."""
        logged = metrics.merge(collectives.all_gather(metrics.to_host([metrics.take()])[0])) | figures
        if logged:
            self._waiting.append(({"step": trainer.global_step, "epoch": trainer.current_epoch} | logged, []))
        self.flush(trainer)
        return logged

    def flush(self, trainer: Trainer, sync: bool = False) -> None:
        """`sync` is for before a checkpoint, which must not reach the disk ahead of its rows."""
        by_rank = collectives.gather(metrics.to_host([entries for _, entries in self._waiting]))
        if trainer.is_global_zero:
            merged = [row | metrics.merge(entries) for (row, _), *entries in zip(self._waiting, *by_rank, strict=True)]
            rows = [{key: value for key, value in row.items() if math.isfinite(value)} for row in merged]
            append_rows(self._job.run_dir / METRICS, rows, sync)
            self._send(trainer.loggers, rows)
            if sync and getattr(self._job.config.logger, "kind", None) == "csv":
                write_csv(self._job.run_dir)
            for logger in trainer.loggers if sync else ():
                if isinstance(logger, TensorBoardLogger):
                    logger.experiment.flush()
        self._waiting.clear()

    @staticmethod
    def _send(loggers: Sequence[Logger], rows: list[dict[str, Any]]) -> None:
        for row in rows:
            for logger in loggers:
                logger.log_metrics({key: value for key, value in row.items() if key != "step"}, row["step"])


def record_event(job: Job, trainer: Trainer, event: str, **details: Any) -> None:
    """Add to system.jsonl, which holds what depends on the machine and so stays out of metrics.jsonl."""
    if trainer.is_global_zero:
        append_rows(job.run_dir / SYSTEM, [{"event": event, "step": trainer.global_step, **details}])


def show_to_callbacks(trainer: Trainer, values: dict[str, float]) -> None:
    trainer.callback_metrics.update({name: torch.tensor(value) for name, value in values.items()})
