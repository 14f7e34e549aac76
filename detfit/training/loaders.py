"""The data module. Each rank loads its own share of the step plan, so Lightning must not add a sampler."""

import gc
import multiprocessing
import os
import sys
from collections.abc import Generator, Iterator
from functools import partial
from itertools import islice
from typing import Any

from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from detfit.config.schema import Config
from detfit.data.augment import flipped_labels
from detfit.data.batches import InferenceShares, Share, TrainingShares
from detfit.data.dataset import Dataset
from detfit.data.plan import StepPlan
from detfit.data.samples import SampleReader
from detfit.distributed import signals
from detfit.distributed.activity import activity
from detfit.distributed.rank import Seat
from detfit.distributed.worker_deaths import escalate_worker_deaths
from detfit.structures import Resize
from detfit.training.job import Job, sharing_for

_MOST_AUTOMATIC_WORKERS = 4


class DetectionData(LightningDataModule):
    def __init__(self, job: Job, seat: Seat, resize: Resize) -> None:
        super().__init__()
        config, dataset, split = job.config, job.dataset, job.dataset.splits["train"]
        reader = SampleReader(
            split, dataset.apply_exif, config.model.masks, flipped_labels(dataset.classes, config.augment)
        )
        plan = StepPlan(split, config.seed, config.batch_size, job.timeline)
        sharing = sharing_for(config, seat.topology.ranks)
        shares = TrainingShares(reader, plan, sharing, seat.rank.number, resize, config.augment, config.seed)
        # One stream for the rest of the run: it starts at the next unseen step, and prefetches across epochs.
        self._stream = _load(shares, range(job.first_step, job.timeline.total_steps), config, seat, "loading")
        self._timeline = job.timeline
        self._validation = ValidationLoader(dataset, "val", config, seat, resize)

    def train_dataloader(self) -> "_RestOfEpoch":
        """Lightning asks anew for each epoch."""
        assert self.trainer is not None
        return _RestOfEpoch(
            self._stream, self._timeline.first_step(self.trainer.current_epoch + 1) - self.trainer.global_step
        )

    def val_dataloader(self) -> "ValidationLoader":
        return self._validation

    def transfer_batch_to_device(self, batch: Share, device: object, dataloader_idx: int) -> Share:
        """Micro-batches move one at a time. Lightning would move the whole step at once."""
        return batch

    def teardown(self, stage: str) -> None:
        self._stream.close()


class _RestOfEpoch:
    def __init__(self, stream: Iterator[Share], steps: int) -> None:
        self._stream, self._steps = stream, steps

    def __len__(self) -> int:
        return max(1, self._steps)

    def __iter__(self) -> Iterator[Share]:
        # With no step left, an empty share takes Lightning to the validation that the last run did not finish.
        return islice(self._stream, self._steps) if self._steps else iter([Share()])


class ValidationLoader:
    """This rank's batches. It ends early after a signal."""

    def __init__(self, dataset: Dataset, name: str, config: Config, seat: Seat, resize: Resize) -> None:
        reader = SampleReader(dataset.splits[name], dataset.apply_exif)
        self._shares = InferenceShares(reader, resize, config.micro_batch_size, seat.rank.number, seat.topology.ranks)
        self._config, self._seat = config, seat

    def __len__(self) -> int:
        return len(self._shares)

    def __iter__(self) -> Iterator[Share]:
        stream = _load(self._shares, range(len(self)), self._config, self._seat, "loading for validation")
        for count, share in enumerate(stream, start=1):
            if count == len(self):
                stream.close()  # Lightning asks for no more, and the workers would stay until the next validation
            yield share
            if activity.stop_signal:
                return


def _load(shares: Any, numbers: range, config: Config, seat: Seat, phase: str) -> Generator[Share, None, None]:
    workers = min(len(numbers), _worker_count(config, seat))
    loader = DataLoader(
        shares,
        batch_size=None,
        sampler=numbers,
        collate_fn=_as_it_is,
        num_workers=workers,
        pin_memory=seat.device.type == "cuda",
        worker_init_fn=partial(_start_worker, os.getpid()),
        # Forked workers share the index's pages.
        multiprocessing_context=multiprocessing.get_context("fork") if workers and sys.platform == "linux" else None,
    )
    with signals.blocked():
        iterator = iter(loader)
    if workers:
        escalate_worker_deaths()
    for _ in numbers:
        activity.enter(phase)
        yield next(iterator)


def _worker_count(config: Config, seat: Seat) -> int:
    if config.data.workers is not None:
        return config.data.workers
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(_MOST_AUTOMATIC_WORKERS, max(1, cores // seat.topology.local_ranks - 1)) if seat.topology.gpus else 0


def _as_it_is(share: Any) -> Any:
    return share


def _start_worker(rank_pid: int, worker_id: int) -> None:
    signals.die_with(rank_pid)
    gc.freeze()  # a collection would touch, and so copy, every object inherited from the rank
