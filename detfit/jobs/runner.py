"""The one way from a request to a result: prepare once, hand the job to the ranks, run them, finish once."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from detfit.config.compose import Request
from detfit.config.schema import Config
from detfit.distributed import collectives
from detfit.distributed.external import run_as_rank
from detfit.distributed.launch import launch
from detfit.distributed.rank import RankContext
from detfit.distributed.topology import Topology, find_topology
from detfit.distributed.watchdog import Watchdog
from detfit.errors import StoppedError
from detfit.jobs.agreement import require_same_request
from detfit.models.precision import limit_kernel_caches
from detfit.redaction import CONCEALED


class HasConfig(Protocol):
    @property
    def config(self) -> Config: ...


Job = TypeVar("Job", bound=HasConfig)
Result = TypeVar("Result")


@dataclass(frozen=True)
class Done(Generic[Result]):
    """In place of a job, where there is nothing left to do."""

    result: Result


@dataclass
class Stages(ABC, Generic[Job, Result]):
    """A command's own part of `run_job`. It is pickled for the ranks, and so is its job."""

    request: Request

    @abstractmethod
    def prepare(self, topology: Topology, held: ExitStack) -> Job | Done[Result]:
        """Once, in the launcher or on rank 0. What is entered on `held`, such as a lock, lasts until the very end."""

    @abstractmethod
    def run(self, job: Job, context: RankContext) -> Result:
        """On every rank."""

    def finish(self, job: Job) -> None:
        """Once, where the job was prepared, after the ranks have succeeded."""

    def launch(self, job: Job, topology: Topology) -> Result:
        """Start the ranks on this machine."""
        return launch(partial(self.run, job), topology, job.config.guards.hang_seconds)

    # Under torchrun, SLURM or Kubeflow the ranks run already, and may be on other nodes.

    def before_preparing(self, context: RankContext, held: ExitStack) -> None:
        """On every rank."""

    def for_other_ranks(self, job: Job) -> Job:
        return job

    def join(self, job: Job, context: RankContext) -> Job:
        """On every rank: complete the job, and check that this node can do it."""
        return job


def run_job(stages: Stages[Job, Result], topology: Topology | None = None) -> Result:
    limit_kernel_caches()
    config = stages.request.config
    topology = topology or find_topology(config.trainer)
    with ExitStack() as held:
        if topology.launcher is None:
            job = stages.prepare(topology, held)
            result = job.result if isinstance(job, Done) else stages.launch(job, topology)
        else:
            job, result = run_as_rank(partial(_run_as_rank, stages, held), topology, config.guards.hang_seconds)
        if not isinstance(job, Done) and (topology.launcher is None or topology.launcher.rank == 0):
            stages.finish(job)
    return result


def _run_as_rank(
    stages: Stages[Job, Result], held: ExitStack, context: RankContext, watchdog: Watchdog
) -> tuple[Job | Done[Result], Result]:
    require_same_request(stages.request)
    stages.before_preparing(context, held)
    job = _prepare_on_rank_0(stages, held, context)
    if isinstance(job, Done):
        return job, job.result
    watchdog.limit = job.config.guards.hang_seconds  # it may come from a checkpoint
    job = stages.join(job, context)
    return job, stages.run(job, context)


def _prepare_on_rank_0(stages: Stages[Job, Result], held: ExitStack, context: RankContext) -> Job | Done[Result]:
    own: Job | Done[Result] | None = None
    message: Job | Done[Result] | StoppedError | None = None
    if context.rank == 0:
        try:
            with context.activity.during("set-up: data and weights", long_call=True):
                own = stages.prepare(context.topology, held)
            message = own if isinstance(own, Done) else stages.for_other_ranks(own)
        except StoppedError as stop:  # all ranks raise it together
            message = stop
    received: Any
    received, concealed = collectives.broadcast((message, CONCEALED))
    CONCEALED.update(concealed)
    if isinstance(received, StoppedError):
        raise received
    return own or received
