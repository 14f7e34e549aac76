"""`self.log` and torchmetrics, merged by name and count. Neither has a public way to change how it is reduced.

Both reduce by position, so ranks that log other names, or hold other numbers of things, mix their values up or hang.
Here a rank only collects, and everything meets at points that all ranks pass.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, Self
from unittest.mock import patch

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.connectors.logger_connector.result import (
    _Metadata,
    _ResultCollection,
    _ResultMetric,
    _Sync,
)
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from torchmetrics import Metric

from detfit.distributed import collectives, metrics


class _Part(NamedTuple):
    """What one rank has under one name."""

    meta: _Metadata
    value: float | None  # None for a torchmetrics object, which gathers its own state
    samples: float


class _LocalResults(_ResultCollection):
    def __init__(self, training: bool, samples_in_batch: Callable[[], int | None]) -> None:
        super().__init__(training)
        self._samples_in_batch = samples_in_batch
        self.step_counts: dict[str, int] = {}  # of the values of this step that are to be merged

    def log(self, fx: str, name: str, value: Any, **options: Any) -> None:
        samples = None if self.batch is None else self._samples_in_batch()
        if samples == 0:
            return
        if options["sync_dist_group"] is None:
            options["sync_dist_fn"] = _Sync.no_op
        options["batch_size"] = samples if options["batch_size"] is None else options["batch_size"]
        super().log(fx, name, value, **options)
        entry = self.get(key := f"{fx}.{name}")
        if self.training and options["on_step"] and entry is not None and entry.is_tensor and _is_merged(entry.meta):
            self.step_counts[key] = 1 if options["batch_size"] is None else options["batch_size"]

    def take_parts(self, on_step: bool) -> dict[str, _Part]:
        if on_step:
            counts, self.step_counts = self.step_counts, {}
            return {key: _Part(self[key].meta, float(self[key]._forward_cache), count) for key, count in counts.items()}
        parts = {}
        for key, entry in self.valid_items():
            meta = entry.meta
            if not entry.is_tensor and entry._computed is not None:
                continue  # the user may have reset it since
            if meta.on_epoch and entry.update_called and meta.sync.group is None and not meta.sync.rank_zero_only:
                count = float(entry.cumulated_batch_size) if entry.is_tensor and meta.is_mean_reduction else 1.0
                parts[key] = _Part(meta, float(entry.value) / (count or 1) if entry.is_tensor else None, count)
        return parts


class MergedLog(ExitStack):
    """While this is entered, `self.log` never communicates. All ranks call `merge`."""

    def __init__(self, trainer: Trainer, samples_in_batch: Callable[[], int | None]) -> None:
        super().__init__()
        self._trainer, self._samples_in_batch = trainer, samples_in_batch

    def __enter__(self) -> Self:
        trainer, epoch_loop = self._trainer, self._trainer.fit_loop.epoch_loop
        for loop in (epoch_loop, epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
            self.enter_context(
                patch.object(loop, "_results", _LocalResults(loop is epoch_loop, self._samples_in_batch))
            )
        end_batches = trainer._logger_connector.epoch_end_reached

        def end_batches_and_merge() -> None:
            end_batches()
            self.merge(on_step=False)

        self.enter_context(patch.object(trainer._logger_connector, "epoch_end_reached", end_batches_and_merge))
        return self

    @property
    def _results(self) -> Any:
        return self._trainer._results

    def merge(self, on_step: bool, news: Any = None) -> list[Any]:
        """Every rank ends up with every name. A value without `sync_dist` stays the rank's own, if it has one.

        Each rank's `news` travels along and is returned, which saves a step a collective.
        """
        module, results, by_key = self._trainer.lightning_module, self._results, defaultdict(list)
        own = results.take_parts(on_step)
        by_rank = collectives.all_gather((own, news))
        for parts, _ in by_rank:
            for key, part in parts.items():
                by_key[key].append(part)
        for key, parts in sorted(by_key.items()):
            meta, is_tensor = parts[0].meta, parts[0].value is not None
            if key not in results:
                results[key] = _ResultMetric(meta, is_tensor).to(module.device)
            entry = results[key]
            entry.has_reset = False
            if not is_tensor:
                entry.value = entry.value if key in own else module.get_submodule(str(meta.metric_attribute))
                entry._computed = entry.value.compute()
            elif _is_merged(meta) or key not in own:
                value = torch.tensor(_reduced(parts), device=module.device)
                setattr(entry, "_forward_cache" if on_step else "_computed", value)
        return [news for _, news in by_rank]


def _is_merged(meta: _Metadata) -> bool:
    return meta.sync.should and not meta.sync.rank_zero_only and meta.sync.group is None


def _reduced(parts: list[Any]) -> float:
    meta, values = parts[0].meta, [part.value for part in parts]
    if meta.is_mean_reduction:
        return metrics.merge([[("", part.value, part.samples) for part in parts if part.samples]]).get("", torch.nan)
    return sum(values) if meta.is_sum_reduction else max(values) if meta.is_max_reduction else min(values)


def gather_state(metric: Metric, *_: Any, **__: Any) -> None:
    """In place of `Metric._sync_dist`, which needs as many tensors on every rank, and of one dtype."""
    by_rank = collectives.all_gather(move_data_to_device(metric.metric_state, "cpu"))
    for name, reduce in metric._reductions.items():
        states = move_data_to_device([state[name] for state in by_rank], metric.device)
        joined: Any = torch.stack(states) if isinstance(states[0], Tensor) else [item for own in states for item in own]
        setattr(metric, name, reduce(joined) if callable(reduce) and len(joined) else joined)


class GatheredMetric(Metric):
    _sync_dist = gather_state


def gathered_states() -> AbstractContextManager[Any]:
    """Make torchmetrics objects, wherever they are kept, survive ranks with fewer samples, or none."""
    original = Metric.sync

    def sync(metric: Metric, *arguments: Any, **options: Any) -> None:
        is_default = metric.process_group is None and metric.dist_sync_fn is None
        with patch.object(metric, "_sync_dist", partial(gather_state, metric) if is_default else metric._sync_dist):
            original(metric, *arguments, **options)

    return patch.object(Metric, "sync", sync)


@contextmanager
def states_kept(module: nn.Module, enabled: bool) -> Iterator[None]:
    """Undo what a batch of no weight adds to a module's torchmetrics objects."""
    own = [part for part in module.modules() if isinstance(part, Metric)] if enabled else []
    states = [(metric, copy.deepcopy(metric.metric_state)) for metric in own]
    yield
    for metric, state in states:
        for name, value in state.items():
            setattr(metric, name, value)
