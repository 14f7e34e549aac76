"""`self.log(sync_dist=True)`, merged by name and count. Lightning has no public way to change how it is reduced.

Lightning reduces by position, so ranks that log other names mix their values up, or hang. Here ranks talk in notes
(`collectives.post_note`), and a merged value is ready whenever Lightning's would be:

- A step's value goes out in a note at once. A rank waits for the others' notes only when it reads its logs.
- An epoch's values are merged in a meeting, which a rank calls when it reads them.
- All ranks also hold a meeting at fixed points. One that is there answers notes until the others arrive, so ranks that
  have logged more or less than others are in step again afterwards.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import torch

from detfit.distributed import collectives
from detfit.plugins import from_lightning, private

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_RESULTS = "trainer.connectors.logger_connector.result"
_VALUE, _READING, _FIXED_POINT = range(3)  # the first field of a note

Scope = Literal["step", "epoch"]


class _Part(NamedTuple):
    """What one rank has under one name."""

    meta: Any
    value: float | None  # None for a torchmetrics object, which gathers its own state
    weight: float


class MergedLog(ExitStack):
    """Takes over the trainer's logs while it is entered. All ranks call `meet`.

    Args:
        samples_in_batch: Their true number, where the batch does not show it. 0 gives the batch no weight.
    """

    def __init__(self, trainer: "Trainer", samples_in_batch: Callable[[], int | None]) -> None:
        super().__init__()
        self._trainer, self._samples_in_batch = trainer, samples_in_batch
        self._new_entry = from_lightning(trainer, f"{_RESULTS}._ResultMetric")
        self._no_sync = from_lightning(trainer, f"{_RESULTS}._Sync").no_op
        self._posted: list[tuple[Any, int, Callable[[], list[Any]]]] = []  # an entry, its id, and the others' notes
        self._step_parts: dict[str, _Part] = {}
        self._is_mixed = False  # whether the ranks have logged different names since the last meeting

    def __enter__(self) -> Self:
        for loop in (self._trainer.fit_loop.epoch_loop, *private.evaluation_loops(self._trainer)):
            log = torch.compiler.disable(partial(self._log, loop._results))
            self.enter_context(private.wrapped(loop._results, "log", log))
            self.enter_context(private.wrapped(loop._results, "metrics", self._read))
        return self

    def after_last_batch(self, call: Callable[[], None]) -> None:
        """Have `call` run at the end of a training epoch and of each evaluation loader, before any hook."""

        def end_batches(original: Any) -> None:
            original()
            call()

        self.enter_context(private.wrapped(self._trainer._logger_connector, "epoch_end_reached", end_batches))

    def meet(self, scope: Scope, news: Any = None, kind: int = _FIXED_POINT) -> list[Any]:
        """Give every rank every name. Returns the `news` of those ranks that have any."""
        self._collect_notes()
        heard: list[Any] = []
        while True:
            has_work = bool(news) or (self._is_mixed if scope == "step" else self._is_due())
            notes = collectives.post_note((kind, has_work))()
            if any(note[0] == _VALUE for note in notes):
                self._is_mixed = True
                continue
            if any(note[1] for note in notes):
                parts = self._step_parts if scope == "step" else self._epoch_parts()
                by_rank = collectives.all_gather((scope == "step", parts, news))
                heard = [news for _, _, news in by_rank if news]
                self._merge([(on_step, theirs) for on_step, theirs, _ in by_rank], parts)
            self._step_parts, self._is_mixed = {}, False
            if kind == _READING or all(note[0] == _FIXED_POINT for note in notes):
                return heard

    def compute_metrics(self) -> None:
        """Of the logged torchmetrics objects. Call it before a meeting: another rank may be waiting in their gather."""
        for entry in self._epoch_entries():
            if not entry.is_tensor and entry._computed is None:
                entry.compute()

    @property
    def _results(self) -> Any:
        return self._trainer._results

    def _log(self, results: Any, original: Any, fx: str, name: str, value: Any, **options: Any) -> None:
        stays_stock = options["sync_dist_group"] is not None or options["enable_graph"] or options["rank_zero_only"]
        if stays_stock or not options["sync_dist"] or not isinstance(value, torch.Tensor):
            original(fx, name, value, **options)
            return
        samples = None if results.batch is None else self._samples_in_batch()
        if options["batch_size"] is None or samples == 0:
            options["batch_size"] = samples
        if samples == 0 and options["reduce_fx"] in ("sum", sum, torch.sum):
            value = torch.zeros_like(value)
        original(fx, name, value, **options | {"sync_dist_fn": self._no_sync})
        if options["on_step"]:
            has_suffix = options["add_dataloader_idx"] and results.dataloader_idx is not None
            key = f"{fx}.{name}.{results.dataloader_idx}" if has_suffix else f"{fx}.{name}"
            self._post(key, results[key], 1 if options["batch_size"] is None else options["batch_size"])

    def _post(self, key: str, entry: Any, count: float) -> None:
        part, key_id = _Part(entry.meta, float(entry._forward_cache), float(count)), zlib.crc32(key.encode())
        self._posted.append((entry, key_id, collectives.post_note((_VALUE, key_id, part.value, part.weight))))
        if self._trainer.training:
            self._step_parts[key] = part

    def _collect_notes(self) -> None:
        posted, self._posted = self._posted, []
        latest: dict[int, dict[int, Any]] = defaultdict(dict)  # by id and rank
        for _, _, wait in posted:
            notes = wait()
            self._is_mixed |= len({note[:2] for note in notes}) > 1
            for rank, (kind, key_id, *numbers) in enumerate(notes):
                if kind == _VALUE:
                    latest[key_id][rank] = numbers
        for entry, key_id, _ in posted:
            parts = [_Part(entry.meta, *numbers) for _, numbers in sorted(latest[key_id].items())]
            entry._forward_cache = entry.value.new_tensor(_reduced(parts))

    def _read(self, original: Any, on_step: bool) -> Any:
        self._collect_notes()
        if not on_step:
            self.compute_metrics()
            if any(entry._computed is None and _is_merged(entry) for entry in self._epoch_entries()):
                self.meet("epoch", kind=_READING)
        return original(on_step)

    def _epoch_entries(self) -> list[Any]:
        return [entry for _, entry in self._results.valid_items() if entry.meta.on_epoch]

    def _is_due(self) -> bool:
        return any(entry._computed is None and self._is_shared(entry) for entry in self._epoch_entries())

    def _is_shared(self, entry: Any) -> bool:
        """A value without `sync_dist` is the rank's own, but a callback that monitors it needs it on every rank."""
        if not entry.is_tensor:  # once it is computed, the user may have reset it
            return entry._computed is None and _is_merged(entry)
        if entry.meta.sync.should:
            return _is_merged(entry)
        callbacks = self._trainer.callbacks  # type: ignore[attr-defined]
        names = self._results._forked_name(entry, on_step=False)
        return any(getattr(callback, "monitor", None) in names for callback in callbacks)

    def _epoch_parts(self) -> dict[str, _Part]:
        parts = {}
        for key, entry in self._results.valid_items():
            if entry.meta.on_epoch and entry._update_count and self._is_shared(entry):
                count = float(entry.cumulated_batch_size) if entry.is_tensor and entry.meta.is_mean_reduction else 1.0
                meta = from_lightning(self._trainer, f"{_RESULTS}._Metadata")(**vars(entry.meta) | {"_sync": None})
                meta.sync = type(entry.meta.sync)(self._no_sync, entry.meta.sync.should)  # or the strategy is pickled
                parts[key] = _Part(meta, float(entry.value) / (count or 1) if entry.is_tensor else None, count)
        return parts

    def _merge(self, by_rank: list[tuple[bool, dict[str, _Part]]], own: dict[str, _Part]) -> None:
        module, results, by_key = self._trainer.lightning_module, self._results, defaultdict(list)
        for on_step, theirs in by_rank:
            for key, part in theirs.items():
                by_key[on_step, key].append(part)
        metric_keys = {tuple(key for key, part in theirs.items() if part.value is None) for _, theirs in by_rank}
        for (on_step, key), parts in by_key.items():
            meta, is_tensor = parts[0].meta, parts[0].value is not None
            if key not in results:
                if not (is_tensor and meta.sync.should):  # as this rank's own `self.log` would make it
                    meta.sync.fn = self._trainer.strategy.reduce
                results[key] = self._new_entry(meta, is_tensor).to(module.device)
            entry = results[key]
            entry.has_reset = False
            if not is_tensor:
                entry.value = entry.value if key in own else module.get_submodule(str(meta.metric_attribute))
                if len(metric_keys) > 1:  # otherwise Lightning computes them when it would, in one order on all ranks
                    entry._computed = entry.value.compute()
            elif meta.sync.should or key not in own:
                setattr(entry, "_forward_cache" if on_step else "_computed", entry.value.new_tensor(_reduced(parts)))


def _is_merged(entry: Any) -> bool:
    sync = entry.meta.sync
    if entry.is_tensor:
        return sync.should and sync.fn is sync.no_op
    return entry.value.sync_on_compute and entry.value.process_group is None and not sync.rank_zero_only


def _reduced(parts: list[Any]) -> float:
    meta, counted = parts[0].meta, [part for part in parts if part.weight]
    if meta.is_mean_reduction:
        total = sum(part.weight for part in counted)
        return sum(part.value * part.weight for part in counted) / total if total else math.nan
    values = [part.value for part in parts]
    return sum(values) if meta.is_sum_reduction else max(values) if meta.is_max_reduction else min(values)
