"""`detfit train`."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

from detfit.config.compose import Request
from detfit.distributed.external import run_as_rank
from detfit.distributed.launch import launch
from detfit.distributed.rank import RankContext
from detfit.distributed.topology import Topology, find_topology
from detfit.distributed.watchdog import Watchdog
from detfit.loading.step_plan import Sharding
from detfit.messages import logger
from detfit.models.build import resize_for
from detfit.models.precision import limit_kernel_caches
from detfit.runs.folder import REPORT, how_to_resume
from detfit.runs.state import TrainResult
from detfit.training.fit import fit
from detfit.training.setup.checks import check_shared_memory
from detfit.training.setup.job import Job
from detfit.training.setup.joining import newest_run_of_other_nodes, require_same_request, share_job
from detfit.training.setup.prepare import prepare
from detfit.training.setup.restarts import with_restarts


def run(request: Request, topology: Topology | None = None) -> TrainResult:
    limit_kernel_caches()
    topology = topology or find_topology(request.config.trainer)
    if topology.launcher is not None:
        return run_as_rank(partial(_join_and_fit, request), topology, request.config.guards.hang_seconds)
    with ExitStack() as held:
        job = prepare(request, topology, held)
        return with_restarts(_launch, job, topology) if isinstance(job, Job) else job


def _launch(job: Job, topology: Topology) -> TrainResult:
    return launch(partial(_fit, job), topology, job.config.guards.hang_seconds)


def _join_and_fit(request: Request, context: RankContext, watchdog: Watchdog) -> TrainResult:
    require_same_request(request)
    with ExitStack() as held:
        handed_over = None
        if request.config.resume == "auto" and request.config.run_dir:
            handed_over = newest_run_of_other_nodes(Path(request.config.run_dir), context.activity, held)
        job = share_job(partial(prepare, request, context.topology, held, handed_over), context.activity)
        if not isinstance(job, Job):
            return job
        watchdog.limit = job.config.guards.hang_seconds  # a resume inherits it
        return _fit(job, context)


def _fit(job: Job, context: RankContext) -> TrainResult:
    config, topology, split = job.config, context.topology, job.dataset.splits["train"]
    images = Sharding.of(config, topology.ranks).images_by_rank(config.batch_size)[0]
    check_shared_memory(split, resize_for(config, job.spec), config.augment.crop, images, config.data.workers, topology)
    result = fit(job, context)
    if not result.finished:
        logger.info(how_to_resume(result.run_dir, result.step))
    elif result.best_score is not None:
        logger.info(f"Done. The best {job.config.monitor} is {result.best_score:.3f}: {result.best_checkpoint}")
        if (result.run_dir / REPORT).exists():
            logger.info(f"Report: {result.run_dir / REPORT}")
    return result
