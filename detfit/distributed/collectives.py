"""Every explicit collective. All ranks call each of these, at points that do not depend on their data."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from detfit.distributed.activity import Activity

T = TypeVar("T")

# The watchdog decides what a hang is. A shorter limit here would also end work that is only slow.
NO_TIMEOUT = timedelta(days=20)

# Like torch's default group, these are set once for the process.
_object_group: Any = None
_activity = Activity()


def connect(store: dist.Store, rank: int, ranks: int, device: torch.device, activity: Activity) -> None:
    global _object_group, _activity
    _activity, on_gpu = activity, device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device)
    with counted():
        backend, device_id = ("nccl", device) if on_gpu else ("gloo", None)
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=ranks, timeout=NO_TIMEOUT, device_id=device_id
        )
        # Python objects travel over gloo, so that a large gather takes no GPU memory.
        _object_group = dist.new_group(backend="gloo", timeout=NO_TIMEOUT) if on_gpu else None


@contextmanager
def counted(phase: str = "waiting for other ranks") -> Iterator[None]:
    """Tell the watchdog of a collective. Include the host read after it: NCCL returns at once and blocks only there."""
    _activity.collectives += 1
    with _activity.during(phase):
        yield


def disconnect() -> None:
    """Leave together: a rank that closed its sockets early would look to the others like a crash."""
    barrier()
    dist.destroy_process_group()


def rank() -> int:
    return dist.get_rank()


def ranks() -> int:
    return dist.get_world_size()


def barrier() -> None:
    with counted():
        dist.barrier(group=_object_group)


def sum_in_place(values: Tensor) -> None:
    with counted():
        dist.all_reduce(values)


def sum_and_read(values: Tensor) -> list[float]:
    with counted():
        dist.all_reduce(values)
        return values.tolist()


def all_gather(value: T) -> list[T]:
    values: list[Any] = [None] * ranks()
    with counted():
        dist.all_gather_object(values, value, group=_object_group)
    return values


def gather(value: T) -> list[T]:
    """Every rank's value on rank 0, and an empty list elsewhere."""
    values: list[Any] = [None] * ranks() if rank() == 0 else []
    with counted():
        dist.gather_object(value, values or None, dst=0, group=_object_group)
    return values


def broadcast(value: T | None) -> T:
    """Rank 0's value."""
    values: list[Any] = [value]
    with counted():
        dist.broadcast_object_list(values, src=0, group=_object_group)
    return values[0]
