"""`detfit predict`: COCO results, pictures and pre-labels for images or videos."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

from detfit.config.compose import Request
from detfit.datasets.scaling_choice import require_fitting_scaling
from detfit.distributed import collectives
from detfit.distributed.external import run_as_rank
from detfit.distributed.launch import launch
from detfit.distributed.rank import RankContext
from detfit.distributed.topology import find_topology
from detfit.errors import UserError
from detfit.images.scaling import Scaling
from detfit.inference.bulk import PICTURES, PredictJob, chunk_size, describe, predict_share
from detfit.inference.results import IMAGES, PREDICTIONS, PRELABELS, UNCERTAIN, write_results
from detfit.inference.sources import ImageFiles, find_source
from detfit.inference.stored import open_model
from detfit.messages import logger
from detfit.models.precision import limit_kernel_caches
from detfit.runs.journal import JOURNAL, Journal
from detfit.runs.locks import require_shared
from detfit.runs.outputs import output_folder, staged
from detfit.training.setup.joining import require_same_request

_OUTPUTS = (PREDICTIONS, IMAGES, UNCERTAIN, PICTURES, PRELABELS, JOURNAL)


def run(request: Request) -> None:
    limit_kernel_caches()
    topology = find_topology(request.config.trainer)
    with ExitStack() as held:
        if topology.launcher is None:
            job = _plan(request, held)
            launch(partial(predict_share, job), topology, job.model.config.guards.hang_seconds)
        else:
            job = run_as_rank(partial(_join_and_predict, request, held), topology, request.config.guards.hang_seconds)
        if topology.launcher is None or topology.launcher.rank == 0:
            _finish(job)


def _join_and_predict(request: Request, held: ExitStack, context: RankContext, _: object) -> PredictJob:
    require_same_request(request)
    with context.activity.during("set-up", long_call=True):
        planned = _plan(request, held) if context.rank == 0 else None
    job: PredictJob = collectives.broadcast(planned)
    require_shared(job.folder, context.activity)
    predict_share(job, context)
    return job


def _plan(request: Request, held: ExitStack) -> PredictJob:
    """`held` keeps the folder locked."""
    model = open_model(request, "predict")
    config = model.config
    run_dir = Path(config.run_dir) if config.run_dir else None
    scaling = Scaling.of(config.data)
    source = find_source(config.source, config.data.exif == "apply", scaling, run_dir and run_dir / PICTURES)
    if isinstance(source, ImageFiles):
        require_fitting_scaling(source.count(), lambda position: source.root / source.files[position], config.data)
    goes_on = run_dir is not None and Journal.is_in(run_dir)
    folder = held.enter_context(output_folder(config.run_dir, "predict", () if goes_on else _OUTPUTS))
    journal = Journal.open(folder, describe(model, source), chunk_size(config))
    if goes_on:
        logger.info(f"Going on with the unfinished job in {folder}.")
    return PredictJob(model, source, folder, journal)


def _finish(job: PredictJob) -> None:
    config = job.model.config
    with staged(job.folder) as staging:
        totals = write_results(job, staging)
        if not totals.readable:
            job.journal.remove()
            raise UserError(
                f"None of the {totals.images} images in {config.source} can be read. The reasons are above."
            )
    job.journal.remove()
    outputs = {"Results": PREDICTIONS, "Least sure first": UNCERTAIN, "Pictures": PICTURES, "Pre-labels": PRELABELS}
    logger.info(
        f"{totals.detections} detections in {totals.readable} of {totals.images} images, "
        f"at threshold={job.model.threshold:.3f}."
    )
    for title, name in outputs.items():
        if (job.folder / name).exists():
            logger.info(f"{title}: {job.folder / name}")
