"""Everything that is decided once, before any rank starts: the config, the data, the first weights, the folder."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from detfit.config.compose import Request
from detfit.config.fields import Kind
from detfit.config.inherit import changes, typed_so_far
from detfit.config.schema import Config
from detfit.datasets.dataset import Dataset
from detfit.datasets.intake import announce
from detfit.datasets.splits.leaks import training_fingerprints, without_trained_images
from detfit.distributed.machine import require_working_driver
from detfit.distributed.topology import Topology
from detfit.errors import UserError
from detfit.loading.step_plan import Sharding, Timeline, images_per_epoch, repeats_for, steps_per_epoch
from detfit.messages import counted, logger
from detfit.models import build
from detfit.models.build import ModelSpec
from detfit.models.detector import Detector
from detfit.models.precision import resolve_precision
from detfit.runs.checkpoints import Checkpoint
from detfit.runs.folder import write_config
from detfit.runs.identity import Identity
from detfit.runs.lease import Lease
from detfit.runs.records import SYSTEM, append_rows
from detfit.runs.resume import StartingPoint, find_start
from detfit.runs.state import RunState, TrainResult
from detfit.storage import writing_to
from detfit.tasks.task import task_of
from detfit.training.optim.freezing import frozen_parameters
from detfit.training.optim.optimizer import try_optimizer
from detfit.training.optim.schedule import try_schedule
from detfit.training.setup.checks import check_dataset, check_settings
from detfit.training.setup.finished import finish, why_done
from detfit.training.setup.job import Job
from detfit.training.setup.limits import limited_data, limited_steps
from detfit.training.setup.new_run import model_spec, new_run
from detfit.training.setup.own_parts import try_metrics, try_transforms
from detfit.training.setup.places import occupy
from detfit.training.setup.resuming import (
    config_to_resume,
    continue_from,
    may_be_other_data,
    refuse_changed_data,
    refuse_changed_recipe,
)


def prepare(
    request: Request, topology: Topology, held: ExitStack, handed_over: Path | None = None
) -> Job | TrainResult:
    """The job to run, or the result if there is nothing left to do. `held` keeps the run folder and the mirror."""
    start = _find_start(request.config, held, handed_over)
    checkpoint = start.checkpoint
    if checkpoint is None:
        job = _new_job(request, start.run, topology)
    else:
        config = config_to_resume(request, checkpoint, start)
        refuse_changed_recipe(checkpoint, config)
        if why := why_done(checkpoint, config.epochs, config.stop_at_step):
            if may_be_other_data(start, checkpoint, config):
                _resumed_data(request, checkpoint, config)  # for its errors
            logger.info(why)
            return finish(start, checkpoint, config, held)
        job = _resumed_job(request, start.run, checkpoint, config, topology)

    config, path = occupy(start, job.config, job.lease, held)
    job = replace(job, config=config, checkpoint=path)
    changed = [str(change) for change in changes(checkpoint.config, config, Kind.OPERATIONAL)] if checkpoint else []
    with writing_to(job.run_dir):
        write_config(job.run_dir, config)
        announce_start(job, topology, changed)
    return job


def _find_start(config: Config, held: ExitStack, handed_over: Path | None) -> StartingPoint:
    if config.trainer.fast_dev_run:
        if config.resume not in (None, "auto"):
            raise UserError(
                "trainer.fast_dev_run starts a run of its own. To try a resume, add stop_at_step in its place."
            )
        return StartingPoint(Identity.new())  # a trial must not take the folder in which the real run is to start
    run_dir = Path(config.run_dir) if config.run_dir else None
    with writing_to(run_dir or Path(config.resume or "runs")):
        return find_start(config.resume, run_dir, config.save.mirror, held, handed_over)


def _new_job(request: Request, run: Identity, topology: Topology) -> Job:
    if topology.gpus:
        require_working_driver(topology.gpus)
    config, dataset, network, initial, trained_before = new_run(request, bool(topology.gpus))
    dataset, trained_on = _data_to_use(config, dataset, trained_before)
    spec = model_spec(config, dataset, network)
    model = build.build_detector(config, spec, initial)
    timeline = Timeline(_epoch_steps(dataset, config), config.epochs)
    _try_parts(config, dataset, model, spec, timeline)
    typed_keys, weights = typed_so_far(request, []), model.state_dict()
    return Job(run, Lease(run.id), config, typed_keys, dataset, trained_on, spec, timeline, weights, RunState())


def _resumed_job(request: Request, run: Identity, checkpoint: Checkpoint, config: Config, topology: Topology) -> Job:
    if topology.gpus:
        require_working_driver(topology.gpus)
    dataset, trained_on = _resumed_data(request, checkpoint, config)
    timeline, state = continue_from(checkpoint, config, dataset.fingerprint(), _epoch_steps(dataset, config))
    spec, step = checkpoint.spec, checkpoint.step
    model = build.rebuild_detector(config, spec, checkpoint.weights)
    _try_parts(config, dataset, model, spec, timeline)
    typed_keys, weights = typed_so_far(request, checkpoint.typed_keys), model.state_dict()
    return Job(run, Lease(run.id), config, typed_keys, dataset, trained_on, spec, timeline, weights, state, step)


def _resumed_data(request: Request, checkpoint: Checkpoint, config: Config) -> tuple[Dataset, list[str]]:
    dataset = task_of(config).load_dataset(config.data)
    announce(dataset)
    check_settings(config, request.typed_keys)
    check_dataset(config, dataset)
    dataset, trained_on = _data_to_use(config, dataset, checkpoint.trained_on or [])
    refuse_changed_data(checkpoint.fingerprint, dataset.fingerprint(), config.allow_data_change)
    return dataset, trained_on


def _data_to_use(config: Config, dataset: Dataset, trained_before: list[str]) -> tuple[Dataset, list[str]]:
    """The images that the run trains and validates on, and the fingerprints of all that its model will have seen."""
    trained_on = training_fingerprints(dataset, trained_before)
    dataset = without_trained_images(dataset, trained_on, config.data)
    return limited_data(dataset, config.trainer, config.batch_size), trained_on


def _epoch_steps(dataset: Dataset, config: Config) -> int:
    train = dataset.splits["train"]
    steps = steps_per_epoch(train, config.batch_size, repeats_for(train, config))
    return limited_steps(steps, config.trainer.limit_train_batches)


def _try_parts(config: Config, dataset: Dataset, model: Detector, spec: ModelSpec, timeline: Timeline) -> None:
    """Raise here what every rank would raise later."""
    build.require_ignoring(model, dataset.unlabelled_classes)
    frozen_parameters(model, config.backbone)
    if config.gradient_checkpointing:
        build.checkpoint_activations(model)
    try_transforms(config, dataset, build.resize_for(config, spec))
    try_metrics(config, dataset)
    try_optimizer(config.optim)
    try_schedule(config.optim, timeline.total_steps)


def announce_start(job: Job, topology: Topology, changed: list[str]) -> None:
    config, precision = job.config, resolve_precision(job.config, bool(topology.gpus))
    if job.checkpoint is not None:
        logger.info(
            f"Resuming {job.checkpoint} at step {job.first_step}." + "".join(f"\n  changed {c}" for c in changed)
        )
    train = job.dataset.splits["train"]
    images = min(config.batch_size, sum(images_per_epoch(train, repeats_for(train, config))))
    sharding = Sharding.of(config, topology.ranks)
    shares, device = sharding.images_by_rank(images), "GPU" if topology.gpus else "CPU"
    branch = f", a branch of {job.run.parent}" if job.run.parent else ""
    logger.info(
        f"Run folder: {job.run_dir}\nRun id: {job.run.id}{branch}\n"
        f"{config.epochs} epochs of {job.timeline.steps_per_epoch} steps, image_size "
        f"{config.image_size}, {precision}. {counted(topology.ranks, f'{device} rank')}; "
        f"a step's {images} images are shared out as {shares}."
    )
    if 0 in shares:
        smaller = "loss_group_size" if config.loss_group_size else "micro_batch_size"
        logger.warning(
            f"{shares.count(0)} of {topology.ranks} ranks are idle. The result is the same, but no faster: use "
            f"{topology.ranks - shares.count(0)} devices, or start a run with a larger batch_size"
            + (f" or a smaller {smaller}." if sharding.whole_passes else ".")
        )
    row = {"event": "start", "step": job.first_step, "ranks": topology.ranks, "device": device}
    append_rows(job.run_dir / SYSTEM, [row | {"precision": precision, "changes": changed}])
