"""Every explicit collective. All ranks call each of these, at points that do not depend on their data."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from detfit.distributed.activity import WAITING, Activity
from detfit.distributed.network import GLOO_INTERFACE
from detfit.errors import DetfitError, first_line

T = TypeVar("T")

_SMALL_BYTES, _NOTE_BYTES = 4096, 128
# The watchdog decides what a hang is. A shorter limit here would also end work that is only slow.
NO_TIMEOUT = timedelta(days=20)

_activity = Activity()  # like torch's default group, one for the process


def connect(store: dist.Store, rank: int, ranks: int, device: torch.device, backend: str) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    device_id = device if backend == "nccl" else None
    with counted():
        with _connecting_gloo() if backend == "gloo" else nullcontext():
            dist.init_process_group(
                backend, store=store, rank=rank, world_size=ranks, timeout=NO_TIMEOUT, device_id=device_id
            )
        _cpu_group(dist.group.WORLD)


def disconnect() -> None:
    """Leave together: a rank that closed its sockets early would look to the others like a crash."""
    barrier()
    dist.destroy_process_group()


def count_in(activity: Activity) -> None:
    global _activity
    _activity = activity


@contextmanager
def counted(phase: str = WAITING) -> Iterator[None]:
    """Tell the watchdog of a collective. Include the host read after it: NCCL returns at once and blocks only there."""
    _activity.collectives += 1
    with _activity.during(phase):
        yield


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def barrier() -> None:
    with counted():
        dist.barrier(group=_cpu_group(dist.group.WORLD))


def sum_in_place(values: Tensor) -> None:
    with counted():
        dist.all_reduce(values)


def sum_and_read(values: Tensor) -> list[float]:
    with counted():
        dist.all_reduce(values)
        return values.tolist()


def start_counting(flags: Sequence[bool]) -> Callable[[], list[int]]:
    """Returns a function that waits for the number of ranks that raised each flag. No GPU is waited for."""
    counts = torch.tensor(flags, dtype=torch.int32, device="cpu")
    with counted():
        work = dist.all_reduce(counts, group=_cpu_group(dist.group.WORLD), async_op=True) if ranks() > 1 else None

    def result() -> list[int]:
        if work is not None:
            with _activity.during(WAITING):
                work.wait()
        return counts.tolist()

    return result


def count_ranks(*flags: bool) -> list[int]:
    return start_counting(flags)()


def all_gather(value: T) -> list[T]:
    """Small values take one round, which matters in every step. torch's own way takes two."""
    if ranks() == 1:
        return [value]
    data = pickle.dumps(value)
    own = _padded(data if len(data) <= _SMALL_BYTES else b"", _SMALL_BYTES)
    values: list[Any] = [torch.empty_like(own) for _ in range(ranks())]
    with counted():
        dist.all_gather(values, own, group=_cpu_group(dist.group.WORLD))
        if all(part[0] for part in values):  # no pickle starts with a zero
            return [pickle.loads(part.numpy().tobytes()) for part in values]
        dist.all_gather_object(values, value, group=_cpu_group(dist.group.WORLD))
    return values


def second_group(timeout: timedelta) -> dist.ProcessGroup:
    """Of all ranks. Its collectives are paired among themselves, and not with those of the default group."""
    with counted():
        return _second_group(dist.group.WORLD, timeout)


def connect_notes() -> None:
    """Call before `post_note`, which ranks may reach at different points."""
    _notes_group(dist.group.WORLD)


def post_note(note: T) -> Callable[[], list[T]]:
    """Starts to gather a few numbers from each rank. Returns a function that waits for them.

    Notes have a group of their own, without a timeout. A rank's nth note meets the others' nth, whatever collectives
    lie in between.
    """
    own = _padded(pickle.dumps(note), _NOTE_BYTES)
    notes = [torch.empty_like(own) for _ in range(ranks())]
    with counted():
        work = dist.all_gather(notes, own, group=_notes_group(dist.group.WORLD), async_op=True)

    def result() -> list[T]:
        work.wait()
        return [pickle.loads(part.numpy().tobytes()) for part in notes]

    return result


def gather(value: T) -> list[T]:
    """Every rank's value on rank 0, and an empty list elsewhere."""
    values: list[Any] = [None] * ranks() if rank() == 0 else []
    with counted():
        dist.gather_object(value, values or None, dst=0, group=_cpu_group(dist.group.WORLD))
    return values


def broadcast(value: T | None) -> T:
    """Rank 0's value."""
    values: list[Any] = [value]
    with counted():
        dist.broadcast_object_list(values, src=0, group=_cpu_group(dist.group.WORLD))
    return values[0]


def broadcast_in_place(tensors: Sequence[Tensor]) -> None:
    with counted():
        for tensor in tensors:
            dist.broadcast(tensor, src=0)


def _padded(data: bytes, size: int) -> Tensor:
    return torch.frombuffer(bytearray(data).ljust(size, b"\0"), dtype=torch.uint8)


@cache
def _second_group(_world: Any, timeout: timedelta) -> Any:
    return dist.new_group(timeout=timeout)


@cache
def _notes_group(_world: Any) -> Any:
    with _connecting_gloo():
        return dist.new_group(backend="gloo", timeout=NO_TIMEOUT)


@cache
def _cpu_group(world: Any) -> Any:
    """Objects and flags travel over gloo, where a large gather takes no GPU memory and a read waits for no kernel."""
    if "gloo" in dist.get_backend(world):
        return world
    with _connecting_gloo():
        return dist.new_group(backend="gloo", timeout=NO_TIMEOUT)


@contextmanager
def _connecting_gloo() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise DetfitError(
            f"The ranks could not connect over gloo: {first_line(error)}. Set {GLOO_INTERFACE} on each node to the "
            "interface that reaches the others."
        ) from None
