"""`detfit train`."""

from contextlib import ExitStack
from functools import partial

from detfit.config.compose import Request
from detfit.distributed.external import run_as_rank
from detfit.distributed.launch import launch
from detfit.distributed.rank import RankContext
from detfit.distributed.topology import find_topology
from detfit.distributed.watchdog import Watchdog
from detfit.messages import logger
from detfit.models.precision import limit_kernel_caches
from detfit.runs.folder import how_to_resume
from detfit.runs.state import TrainResult
from detfit.training.fit import fit
from detfit.training.setup.job import Job
from detfit.training.setup.joining import require_same_request, share_job
from detfit.training.setup.prepare import prepare


def run(request: Request) -> TrainResult:
    limit_kernel_caches()
    topology = find_topology(request.config.trainer)
    with ExitStack() as held:
        if topology.launcher is None:
            job = prepare(request, topology, held)
            return launch(partial(_fit, job), topology, job.config.guards.hang_seconds) if isinstance(job, Job) else job

        def as_rank(context: RankContext, watchdog: Watchdog) -> TrainResult:
            require_same_request(request)
            job = share_job(partial(prepare, request, topology, held), context.activity)
            if not isinstance(job, Job):
                return job
            watchdog.limit = job.config.guards.hang_seconds  # a resume inherits it
            return _fit(job, context)

        return run_as_rank(as_rank, topology, request.config.guards.hang_seconds)


def _fit(job: Job, context: RankContext) -> TrainResult:
    result = fit(job, context)
    if not result.finished:
        logger.info(how_to_resume(result.run_dir, result.step))
    elif result.best_score is not None:
        logger.info(
            f"Done. The best {job.config.monitor} is {result.best_score:.3f}: {result.best_checkpoint}\n"
            f"Report: {result.run_dir / 'report.html'}"
        )
    return result
