"""What it means to be a rank, however the process was started."""

import json
import logging
import os
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from detfit.distributed import collectives, signals
from detfit.distributed.activity import Activity
from detfit.distributed.topology import Topology
from detfit.distributed.workers import worker_death_behind
from detfit.errors import DetfitError, StoppedError, UserError
from detfit.messages import logger

_FAILURE_KEY = "failure"
_FRAMES_SHOWN = 15  # the outer ones are all Lightning's


@dataclass(frozen=True)
class RankContext:
    """A rank's place in the job, fixed at launch, and what the rank is doing."""

    topology: Topology
    rank: int
    local_rank: int
    node: int
    activity: Activity = field(default_factory=Activity)

    @property
    def device(self) -> torch.device:
        gpus = self.topology.gpus  # SLURM can show each task its own GPU only
        return torch.device("cuda", gpus[self.local_rank % len(gpus)]) if gpus else torch.device("cpu")


@contextmanager
def connected(context: RankContext, store: dist.Store) -> Iterator[None]:
    """Join the process group, with signals turned into a flag and only rank 0 printing messages."""
    rank, ranks, activity = context.rank, context.topology.ranks, context.activity

    def request_stop(number: int) -> None:
        activity.stop_signal = activity.stop_signal or number

    # torchrun's variables, where Lightning, other libraries and users' code look for the rank.
    place = {"RANK": rank, "LOCAL_RANK": context.local_rank, "GROUP_RANK": context.node, "WORLD_SIZE": ranks}
    os.environ.update({name: str(value) for name, value in place.items()})
    if rank:
        logger.setLevel(logging.ERROR)
    with signals.noticed_by(request_stop):
        signals.unblock()
        collectives.connect(dist.PrefixStore("group", store), rank, ranks, context.device, activity)
        try:
            yield
        except StoppedError:  # raised by all ranks together
            collectives.disconnect()
            raise
        except BaseException as error:
            if death := worker_death_behind(error):
                raise DetfitError(
                    f"Rank {rank} lost a loader worker: {death} If memory ran out, lower data.workers."
                ) from None
            raise
        collectives.disconnect()


def as_failure(error: BaseException, rank: int) -> DetfitError:
    if isinstance(error, DetfitError):
        return error
    stack = "".join(traceback.format_exception(error, limit=-_FRAMES_SHOWN))
    return DetfitError(f"Rank {rank} failed:\n{stack.rstrip()}")


def claim_failure(store: dist.Store, failure: DetfitError) -> bool | None:
    """Record the job's failure unless one is there: later ones are only its consequences.

    Returns whether this one was first, or None if the store does not answer.
    """
    text, answers = json.dumps([os.getpid(), failure.exit_code, str(failure)]), []

    def claim() -> None:
        with suppress(dist.DistError):
            answers.append(store.compare_set(_FAILURE_KEY, "", text).decode() == text)

    thread = threading.Thread(target=claim, daemon=True)
    thread.start()
    thread.join(timeout=2)
    return answers[0] if answers else None


def recorded_failure(store: dist.Store) -> DetfitError | None:
    if not store.check([_FAILURE_KEY]):
        return None
    _, exit_code, message = json.loads(store.get(_FAILURE_KEY))
    failure = {1: DetfitError, 2: UserError}.get(exit_code, StoppedError)(message)
    failure.exit_code = exit_code
    return failure
