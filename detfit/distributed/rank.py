"""What it means to be a rank, however the process was started."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from detfit.distributed import collectives, signals
from detfit.distributed.activity import Activity
from detfit.distributed.machine import require_working_driver
from detfit.distributed.topology import Topology
from detfit.errors import StoppedError
from detfit.messages import logger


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
    variables = {name: str(value) for name, value in place.items()}
    if not context.topology.gpus:  # Lightning starts CUDA wherever it counts a GPU, and fails on a broken driver
        variables["CUDA_VISIBLE_DEVICES"] = ""
    if rank:
        logger.setLevel(logging.ERROR)
    with signals.noticed_by(request_stop), _environment(variables):
        signals.unblock()
        if context.topology.gpus:
            require_working_driver([context.device])
        collectives.count_in(activity)
        collectives.connect(dist.PrefixStore("group", store), rank, ranks, context.device, context.topology.backend)
        try:
            yield
        except StoppedError:  # raised by all ranks together
            collectives.disconnect()
            raise
        collectives.disconnect()


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """A script may start another job afterwards, which has to find the variables as its launcher set them."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
