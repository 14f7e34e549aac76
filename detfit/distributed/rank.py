"""What it means to be a rank, however the process was started."""

import json
import logging
import os
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist

from detfit.distributed import collectives, signals
from detfit.distributed.activity import activity
from detfit.distributed.topology import Rank, Topology
from detfit.distributed.worker_deaths import worker_death_behind
from detfit.errors import DetfitError, StoppedError, UserError
from detfit.messages import logger

_FAILURE_KEY = "failure"
_FRAMES_SHOWN = 15  # the outer ones are all Lightning's


@dataclass(frozen=True)
class Seat:
    """A rank's place in the job."""

    topology: Topology
    rank: Rank

    @property
    def device(self) -> torch.device:
        return self.topology.device(self.rank)

    @property
    def is_first(self) -> bool:
        return self.rank.number == 0


@contextmanager
def seated(seat: Seat, store: dist.Store) -> Iterator[None]:
    """Join the process group, with signals turned into a flag and only rank 0 talking."""

    def request_stop(number: int) -> None:
        activity.stop_signal = activity.stop_signal or number

    # Users' code and libraries look for these.
    os.environ.update(
        RANK=str(seat.rank.number), LOCAL_RANK=str(seat.rank.local_number), WORLD_SIZE=str(seat.topology.ranks)
    )
    if not seat.is_first:
        logger.setLevel(logging.ERROR)
    with signals.noticed_by(request_stop):
        signals.unblock()
        collectives.connect(dist.PrefixStore("group", store), seat.rank.number, seat.topology.ranks, seat.device)
        try:
            yield
        except StoppedError:  # raised by all ranks together
            collectives.disconnect()
            raise
        except BaseException as error:
            if death := worker_death_behind(error):
                raise DetfitError(
                    f"Rank {seat.rank.number} lost a loader worker: {death} If memory ran out, lower data.workers."
                ) from None
            raise
        collectives.disconnect()


def as_failure(error: BaseException, seat: Seat) -> DetfitError:
    if isinstance(error, DetfitError):
        return error
    return DetfitError(
        f"Rank {seat.rank.number} failed:\n{''.join(traceback.format_exception(error, limit=-_FRAMES_SHOWN)).rstrip()}"
    )


def claim_failure(store: dist.Store, failure: DetfitError) -> bool | None:
    """Record the job's failure unless one is there: later ones are only its echoes.

    Returns whether this one was first, or None if the store does not answer.
    """
    text, answers = json.dumps([os.getpid(), failure.exit_code, str(failure)]), []

    def claim() -> None:
        try:
            answers.append(store.compare_set(_FAILURE_KEY, "", text).decode() == text)
        except dist.DistError:
            return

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
