"""torchmetrics' objects on ranks that hold different numbers of things. It has no public way to change their gather."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat
from torchmetrics.utilities.distributed import gather_all_tensors

from detfit.distributed import collectives
from detfit.patching import replaced


def gather_state(metric: Metric) -> None:
    """In place of `Metric._sync_dist`, which needs as many tensors on every rank, and of one dtype."""
    by_rank = collectives.all_gather(_moved(_state(metric), "cpu"))
    for name, reduce in metric._reductions.items():
        states = [state[name] for state in by_rank]
        states = states if metric.compute_on_cpu and isinstance(states[0], list) else _moved(states, metric.device)
        joined: Any
        if isinstance(states[0], Tensor):
            joined = states if reduce is dim_zero_cat else torch.stack(states)
        elif reduce is dim_zero_cat:
            joined = [item for own in states for item in own]
        else:  # in turns, as torchmetrics does it, which is the order that the samples were dealt in
            joined = [item for turn in zip_longest(*states) for item in turn if item is not None]
        setattr(metric, name, reduce(joined) if callable(reduce) and len(joined) else joined)


class GathersUnevenStates(Metric):
    def _sync_dist(self, dist_sync_fn: Any = gather_all_tensors, process_group: Any = None) -> None:
        if _is_default(dist_sync_fn, process_group or self.process_group):
            gather_state(self)
        else:
            super()._sync_dist(dist_sync_fn, process_group)


def with_coco_evaluation(metric: Metric, evaluation: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Have `MeanAveragePrecision.compute` call `evaluation` with its `COCOeval` class and that class's arguments."""
    owner: Any = getattr(metric, "_coco_backend", metric)  # since torchmetrics 1.7
    return replaced(type(owner), cocoeval=partial(evaluation, owner.cocoeval))


def has_own_sync(metric: Metric) -> bool:
    is_overridden = not type(metric)._sync_dist.__module__.startswith(("torchmetrics.", "detfit."))
    return is_overridden or bool(metric.dist_sync_on_step or metric.dist_sync_fn or metric.process_group)


def uneven_states_gathered() -> AbstractContextManager[Any]:
    """Make torchmetrics objects, wherever they are kept, survive ranks with fewer samples, or none."""
    original = Metric.sync

    def sync_dist(metric: Metric, stock: Any, gather: Any, process_group: Any = None) -> None:
        if _is_default(gather, process_group) and len(set(collectives.all_gather(_layout(metric)))) > 1:
            gather_state(metric)
        else:
            stock(gather, process_group=process_group)

    def sync(metric: Metric, *arguments: Any, **options: Any) -> None:
        if has_own_sync(metric):
            return original(metric, *arguments, **options)
        with replaced(metric, _sync_dist=partial(sync_dist, metric, metric._sync_dist)):
            return original(metric, *arguments, **options)

    return replaced(Metric, sync=sync)


@contextmanager
def states_kept(metrics: Iterable[Metric]) -> Iterator[None]:
    """Undo what a batch of no weight adds to `metrics`."""
    states = [(metric, copy.deepcopy(_state(metric))) for metric in metrics]
    yield
    for metric, state in states:
        for name, value in state.items():
            setattr(metric, name, value)


def _is_default(gather: object, process_group: object) -> bool:
    return gather is gather_all_tensors and process_group is None


def _state(metric: Metric) -> dict[str, Any]:
    return {name: getattr(metric, name) for name in metric._reductions}


def _moved(values: Any, device: torch.device | str) -> Any:
    return apply_to_collection(values, Tensor, lambda tensor: tensor.detach().to(device))


def _layout(metric: Metric) -> str:
    """What has to be equal on all ranks for torchmetrics' own gather."""
    parts: list[object] = []
    for name, state in _state(metric).items():
        if isinstance(state, Tensor):
            parts.append((state.dtype, state.shape))
        else:
            kinds = [(item.dtype, item.dim()) if isinstance(item, Tensor) else None for item in state]
            parts.append(sorted(set(map(str, kinds))) if metric._reductions[name] is dim_zero_cat else kinds)
    return str(parts)
