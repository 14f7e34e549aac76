"""`detfit train`."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from detfit.config.checking import flatten
from detfit.config.compose import Request
from detfit.config.targets import add_to_import_path
from detfit.datasets.splits.leaks import without_trained_images
from detfit.distributed.rank import RankContext
from detfit.distributed.topology import Topology
from detfit.jobs.agreement import require_same
from detfit.jobs.hand_over import newest_run_of_other_nodes
from detfit.jobs.runner import Done, Stages, run_job
from detfit.loading.step_plan import Sharding
from detfit.messages import logger
from detfit.models.build import resize_for
from detfit.runs.folder import REPORT, how_to_resume
from detfit.runs.state import TrainResult
from detfit.tasks.task import task_of
from detfit.training.fit import fit
from detfit.training.setup.checks import check_shared_memory
from detfit.training.setup.job import Job
from detfit.training.setup.limits import limited_data
from detfit.training.setup.prepare import prepare
from detfit.training.setup.restarts import with_restarts


def run(request: Request, topology: Topology | None = None) -> TrainResult:
    return run_job(_Training(request), topology)


@dataclass
class _Training(Stages[Job, TrainResult]):
    handed_over: Path | None = None

    def prepare(self, topology: Topology, held: ExitStack) -> Job | Done[TrainResult]:
        job = prepare(self.request, topology, held, self.handed_over)
        return job if isinstance(job, Job) else Done(job)

    def run(self, job: Job, context: RankContext) -> TrainResult:
        return _fit(job, context)

    def launch(self, job: Job, topology: Topology) -> TrainResult:
        return with_restarts(super().launch, job, topology)

    def before_preparing(self, context: RankContext, held: ExitStack) -> None:
        config = self.request.config
        if config.resume == "auto" and config.run_dir:
            self.handed_over = newest_run_of_other_nodes(Path(config.run_dir), context.activity, held)

    def for_other_ranks(self, job: Job) -> Job:
        return replace(job, dataset=replace(job.dataset, splits={}))

    def join(self, job: Job, context: RankContext) -> Job:
        """The other ranks read the dataset themselves, to show that they see the same."""
        with context.activity.during("set-up: data", long_call=True):
            if context.rank:
                add_to_import_path(job.config.config_dir)
                dataset = task_of(job.config).load_dataset(job.config.data)
                dataset = without_trained_images(dataset, job.trained_on, job.config.data)
                job = replace(job, dataset=limited_data(dataset, job.config.trainer, job.config.batch_size))
            fingerprint = flatten(job.dataset.fingerprint())
        require_same(fingerprint, "dataset", "Give every node the same copy of it.")
        return job


def _fit(job: Job, context: RankContext) -> TrainResult:
    config, topology, split = job.config, context.topology, job.dataset.splits["train"]
    images = Sharding.of(config, topology.ranks).images_by_rank(config.batch_size)[0]
    check_shared_memory(split, resize_for(config, job.spec), config.augment.crop, images, config.data.workers, topology)
    result = fit(job, context)
    if not result.finished:
        logger.info(how_to_resume(result.run_dir, result.step))
    elif result.best_score is not None:
        logger.info(f"Done. The best {job.config.monitor} is {result.best_score:.3f}: {result.best_checkpoint}")
        if result.best_step == 0:
            logger.warning(
                "Training did not improve on the model that it started from, so the best checkpoint is that model. "
                "Try a lower optim.lr, more epochs or more images."
            )
        if (result.run_dir / REPORT).exists():
            logger.info(f"Report: {result.run_dir / REPORT}")
    return result
