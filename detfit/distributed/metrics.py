"""Metrics merged by name and weighted by their counts.

Lightning's `sync_dist` reduces by position, so ranks that log different keys mix their values up, or hang. Here a rank
only collects; names meet when the collections are merged.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from detfit.distributed import collectives

Entry = tuple[str, float | Tensor, float]
"""A name, a mean, and how many things it is the mean of."""

_RESERVED = ("step", "epoch")
_collected: list[Entry] = []


def log(name: str, value: float | Tensor, count: float = 1) -> None:
    """Record `value`, the mean over `count` things, in the current step's or validation's row of `metrics.jsonl`.

    Call it from a model or a callback, on any ranks and in any order. It never communicates, and does not wait for
    the GPU. The row gets the mean over all calls on all ranks, weighted by `count`.
    """
    if not isinstance(name, str) or name in _RESERVED or not count >= 0:
        raise ValueError(f"Cannot log {name!r} with count={count}. Use a name other than {_RESERVED} and a count >= 0.")
    if count:
        _collected.append((name, value.detach().double().mean() if isinstance(value, Tensor) else float(value), count))


def take() -> list[Entry]:
    """What was logged since the last call."""
    entries = _collected.copy()
    _collected.clear()
    return entries


def put_back(entries: list[Entry]) -> None:
    """Make `entries` all that is logged, as before an attempt that failed."""
    _collected[:] = entries


def merge_over_ranks() -> dict[str, float]:
    """Take what every rank has logged, and merge it. All ranks call this."""
    return merge(collectives.all_gather(to_host([take()])[0]))


def to_host(collections: Sequence[list[Entry]]) -> list[list[Entry]]:
    """Replace tensors with floats, in one read from the GPU."""
    tensors = [value for entries in collections for _, value, _ in entries if isinstance(value, Tensor)]
    on_gpu = [tensor for tensor in tensors if not tensor.is_cpu]
    read = dict(zip(map(id, on_gpu), torch.stack(on_gpu).tolist(), strict=True)) if on_gpu else {}
    return [[(name, float(read.get(id(value), value)), count) for name, value, count in own] for own in collections]


def merge(collections: Iterable[list[Entry]]) -> dict[str, float]:
    """Each name's weighted mean. `fsum` makes it independent of the order, and so of which rank logged what."""
    by_name: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for entries in collections:
        for name, value, count in entries:
            by_name[name].append((float(value) * count, count))
    return {
        name: math.fsum(total for total, _ in parts) / math.fsum(count for _, count in parts)
        if all(math.isfinite(total) for total, _ in parts)
        else math.nan
        for name, parts in sorted(by_name.items())
    }
