"""A data loader whose steps do not depend on the number of ranks."""

import copy
import math
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, Self

import numpy as np
import torch
from lightning_utilities.core.rank_zero import rank_zero_warn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from detfit.distributed import collectives
from detfit.errors import UserError

_ORDER, _SAMPLE = 0, 1  # independent streams of random numbers

Padding = Literal["even", "if empty", "none"]
"""Which shards of an evaluation get a repeated sample: all short ones, empty ones (with no weight), or none."""


class GlobalBatchLoader:
    """`DataLoader`'s arguments, but `batch_size` is the whole step, of which each rank loads its share.

    The order comes from `seed` and the epoch. While a sample is loaded, Python's, NumPy's and torch's generators are
    seeded from its place in that order. So neither depends on the ranks, the workers, or where a run was stopped.

    A rank whose share is empty gets the step's first sample, so that the module's code runs on every rank. `SafeDDP`
    gives that batch no weight. A `sampler` or `batch_sampler` describes all ranks' data together.

    Args:
        seed: By default the `generator`'s, or `seed_everything`'s, or 0.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        *,
        drop_last: bool = False,
        generator: torch.Generator | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        if isinstance(dataset, IterableDataset) or batch_size is None:
            raise UserError("GlobalBatchLoader needs a map-style dataset and a batch_size. Use a DataLoader for this.")
        if isinstance(getattr(batch_sampler, "sampler", sampler), DistributedSampler):
            raise UserError("GlobalBatchLoader shares out the steps itself. Remove the DistributedSampler.")
        if not options.get("in_order", True):
            raise UserError("With in_order=False, the ranks' batches would belong to different steps. Remove it.")
        self.dataset, self.batch_size, self.drop_last = dataset, batch_size, drop_last
        if seed is None:
            seed = generator.initial_seed() if generator else int(os.environ.get("PL_GLOBAL_SEED", 0))
        self.seed = seed
        self.samples = 0  # in this rank's share of the latest step
        self.loss_weight = 1.0  # turns DDP's mean of the ranks' mean losses into the mean over that step
        self.is_weighted = False  # whether anything applies that weight
        whole = DataLoader(dataset, batch_size, shuffle, sampler, batch_sampler, drop_last=drop_last)
        self.batch_sampler: Any = whole.batch_sampler  # of whole steps
        self._batches: list[list[tuple[Any, int]]] = []
        # With a generator of its own, starting an epoch draws nothing from the model's.
        self._loader = DataLoader(_Seeded(dataset), batch_sampler=self._batches, generator=torch.Generator(), **options)
        self._epoch = self._first_step = 0
        self._position = (0, 0)
        self._evaluates = False
        self.padding: Padding = "even"

    @property
    def sampler(self) -> Self:
        """Where Lightning looks for `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._epoch, self._first_step = epoch, 0
        self._position = epoch, self._first_step

    def for_evaluation(self, padding: Padding) -> Self:
        """The same data, dealt as `DistributedSampler` deals it, in batches of a share's size."""
        view = copy.copy(self)
        view._evaluates, view.padding = True, padding
        return view

    def __len__(self) -> int:
        return len(self._plan(self._epoch)) if self._evaluates else len(self.batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        """A generator, because Lightning makes its iterator before it sets the epoch."""
        epoch, first, self._first_step = self._epoch, self._first_step, 0
        plan = self._plan(epoch)[first:]
        if collectives.ranks() > 1 and not self.is_weighted:
            rank_zero_warn(
                f"This GlobalBatchLoader loads one of {collectives.ranks()} ranks' shares. Use SafeDDP, which weights "
                "uneven ones. For all the data in this process, call torch.distributed.destroy_process_group() first."
            )
        self._batches[:] = [batch for batch, _, _ in plan]
        for step, (batch, (_, samples, weight)) in enumerate(zip(self._loader, plan, strict=True), first + 1):
            self.samples, self.loss_weight = samples, weight
            self._position = (epoch, step) if step < first + len(plan) else (epoch + 1, 0)
            self._epoch = self._position[0]
            yield batch

    def state_dict(self) -> dict[str, Any]:
        """Equal on all ranks."""
        return {"global_batch_position": list(self._position), "seed": self.seed, "steps": len(self.batch_sampler)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        epoch, step = state["global_batch_position"]
        if state["steps"] != len(self.batch_sampler):
            rank_zero_warn(
                f"An epoch had {state['steps']} steps and now has {len(self)}, so the dataset or batch_size has "
                "changed. The run goes on from the start of an epoch, and a schedule in steps no longer fits."
            )
            epoch, step = epoch + bool(step), 0
        self.seed, self._position = state["seed"], (epoch, step)
        self._epoch, self._first_step = self._position

    def _plan(self, epoch: int) -> list[tuple[list[tuple[Any, int]], int, float]]:
        """For each of this rank's batches: its indices with their seeds, its true size, and its loss's weight."""
        rank, ranks = collectives.rank(), collectives.ranks()
        with _seeded(order_seed := int(np.random.default_rng([self.seed, _ORDER, epoch]).integers(2**32))):
            for part in (self.batch_sampler, getattr(self.batch_sampler, "sampler", None)):
                if isinstance(own := getattr(part, "generator", None), torch.Generator):
                    own.manual_seed(order_seed)
                if set_epoch := getattr(part, "set_epoch", None):
                    set_epoch(epoch)
            steps = [list(indices) for indices in self.batch_sampler]
        seeds = np.random.default_rng([self.seed, _SAMPLE, epoch]).integers(2**32, size=sum(map(len, steps)))
        if self._evaluates:
            order, size = [i for step in steps for i in step], math.ceil(max(map(len, steps), default=1) / ranks)
            total = ranks * math.ceil(len(order) / ranks) if self.padding == "even" else len(order)
            shard = [(order[p % len(order)], int(seeds[p % len(order)])) for p in range(rank, total, ranks)]
            if order and not shard and self.padding == "if empty":
                return [([(order[0], int(seeds[0]))], 0, 1.0)]
            batches = [shard[start : start + size] for start in range(0, len(shard), size)]
            return [(batch, len(batch), 1.0) for batch in batches]
        plan, start = [], 0
        for step in steps:
            slots = range(rank, len(step), ranks)
            batch = [(step[slot], int(seeds[start + slot])) for slot in slots or [0]]
            plan.append((batch, len(slots), len(slots) * ranks / len(step)))
            start += len(step)
        return plan


class _Seeded(Dataset):
    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def __getitem__(self, key: tuple[Any, int]) -> Any:
        with _seeded(key[1]):
            return self.dataset[key[0]]

    def __getattr__(self, name: str) -> Any:
        """For a `worker_init_fn` that looks at `get_worker_info().dataset`."""
        if name.startswith("__") or name == "dataset":
            raise AttributeError(name)
        return getattr(self.dataset, name)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Without workers, samples are loaded beside the model, whose generators must go on as they were."""
    python, numpy, torch_cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(torch_cpu)
