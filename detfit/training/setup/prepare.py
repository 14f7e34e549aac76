"""Everything that is decided once, before any rank starts: the config, the data, the first weights, the folder."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from detfit.config.compose import Request
from detfit.config.fields import Kind
from detfit.config.inherit import changes, typed_so_far
from detfit.config.schema import Config
from detfit.datasets.dataset import Dataset
from detfit.datasets.intake import announce
from detfit.datasets.scaling_choice import settle_scaling
from detfit.datasets.splits.leaks import training_fingerprints, without_trained_images
from detfit.distributed.machine import require_working_driver
from detfit.distributed.topology import Topology
from detfit.errors import UserError
from detfit.loading.step_plan import Sharding, Timeline, images_per_epoch, repeats_for, steps_per_epoch
from detfit.messages import counted, logger
from detfit.models import build
from detfit.models.build import InitialWeights, ModelSpec
from detfit.models.precision import resolve_precision
from detfit.models.pretrained import read_tensor_file, state_dict_in
from detfit.planning.plan import Plan, follows_size, make_plan
from detfit.runs.checkpoints import Checkpoint, is_detfit
from detfit.runs.folder import write_config
from detfit.runs.identity import Identity
from detfit.runs.mirror import local_copy
from detfit.runs.records import SYSTEM, append_rows
from detfit.runs.resume import StartingPoint, find_start
from detfit.runs.state import RunState, TrainResult
from detfit.storage import writing_to
from detfit.tasks.task import task_of
from detfit.training.optim.freezing import frozen_parameters
from detfit.training.optim.optimizer import try_optimizer
from detfit.training.optim.schedule import try_schedule
from detfit.training.setup.checks import check_dataset, check_settings, refuse_frozen_noise
from detfit.training.setup.finished import already_done
from detfit.training.setup.job import Job
from detfit.training.setup.limits import as_dev_run, limited_data, limited_steps
from detfit.training.setup.own_parts import try_metrics, try_transforms
from detfit.training.setup.places import occupy
from detfit.training.setup.resuming import config_to_resume, continue_from, may_be_other_data, refuse_changed_recipe


def prepare(
    request: Request, topology: Topology, held: ExitStack, handed_over: Path | None = None
) -> Job | TrainResult:
    """The job to run, or the result if there is nothing left to do. `held` keeps the run folder and the mirror."""
    config, run_dir = request.config, Path(request.config.run_dir) if request.config.run_dir else None
    if config.trainer.fast_dev_run and config.resume not in (None, "auto"):
        raise UserError("trainer.fast_dev_run starts a run of its own. To try a resume, add stop_at_step in its place.")
    # A trial must not take the folder in which the real run is to start.
    start = StartingPoint(Identity.new())
    if not config.trainer.fast_dev_run:
        with writing_to(run_dir or Path(config.resume or "runs")):
            start = find_start(config.resume, run_dir, config.save.mirror, held, handed_over)
    checkpoint = start.checkpoint
    if checkpoint is not None:
        config = config_to_resume(request, checkpoint, start)
        refuse_changed_recipe(checkpoint, config)
        if not may_be_other_data(start, checkpoint, config) and (
            result := already_done(start, checkpoint, config, held)
        ):
            return result
    if topology.gpus:
        require_working_driver()

    dataset = task_of(config).load_dataset(config.data)
    if checkpoint is None:
        dataset = settle_scaling(dataset, request.auto_keys)
    announce(dataset)
    if checkpoint is None:
        network = build.describe_network(config)
        plan = plan_run(request, dataset, network, bool(topology.gpus))
        config = as_dev_run(plan.config)
        if plan.choices:
            logger.info(str(plan))
        refuse_frozen_noise(config, request.typed_keys)
    check_settings(config, request.typed_keys)
    check_dataset(config, dataset)
    trained_on = training_fingerprints(dataset, _trained_on_so_far(checkpoint, config))
    dataset = limited_data(without_trained_images(dataset, trained_on, config.data), config)
    train, fingerprint = dataset.splits["train"], dataset.fingerprint()
    epoch_steps = steps_per_epoch(train, config.batch_size, repeats_for(train, config))
    epoch_steps = limited_steps(epoch_steps, config.trainer.limit_train_batches)
    if checkpoint is None:
        timeline, state = Timeline(epoch_steps, config.epochs), RunState()
        most, usual = dataset.max_detections_in(config.tiles.size), float(train.objects_per_image().mean())
        spec = ModelSpec(list(dataset.classes), dataset.category_ids, most, usual, network)
        model = build.build_detector(config, spec, initial_weights(config, spec))
    else:
        timeline, state = continue_from(checkpoint, config, fingerprint, epoch_steps)
        if result := already_done(start, checkpoint, config, held):
            return result
        spec = checkpoint.spec
        model = build.rebuild_detector(config, spec, checkpoint.weights)
    build.require_ignoring(model, dataset.unlabelled_classes)
    frozen_parameters(model, config.backbone)  # for its errors
    if config.gradient_checkpointing:
        build.checkpoint_activations(model)  # likewise
    try_transforms(config, dataset, build.resize_for(config, spec))
    try_metrics(config, dataset)
    try_optimizer(config.optim)
    try_schedule(config.optim, timeline.total_steps)

    config, lease, path = occupy(start, config, held)
    typed_keys = typed_so_far(request, checkpoint.typed_keys if checkpoint else [])
    step = checkpoint.step if checkpoint else 0
    weights = model.state_dict()
    job = Job(
        start.run,
        lease,
        config,
        typed_keys,
        dataset,
        fingerprint,
        trained_on,
        spec,
        timeline,
        weights,
        state,
        step,
        path,
    )
    changed = [str(change) for change in changes(checkpoint.config, config, Kind.OPERATIONAL)] if checkpoint else []
    with writing_to(job.run_dir):
        write_config(job.run_dir, config)
        announce_start(job, topology, changed)
    return job


def plan_run(request: Request, dataset: Dataset, network: dict[str, Any] | None, on_gpu: bool) -> Plan:
    """`network` is a hub model's description."""
    config = request.config
    if "size" in request.typed_keys and not follows_size(request.auto_keys):
        raise UserError("size has no effect on this recipe. Remove it, or use +experiment=coco_seg or coco_det.")
    dataset.require_trainable(masks=False)
    earlier = initial.config if (initial := _initial_checkpoint(config)) else None
    default = build.resize_for(config, ModelSpec([], [], 0, network=network))
    plan = make_plan(config, request.auto_keys, task_of(config).rules, dataset, default, on_gpu, earlier)
    return plan._replace(config=plan.config.storing(config.interpolations))


def initial_weights(config: Config, spec: ModelSpec) -> InitialWeights | None:
    if config.init_from is None:
        return None
    path, label = local_copy(config.init_from), f"init_from={config.init_from}"
    content = read_tensor_file(path)
    if is_detfit(content):
        checkpoint = Checkpoint.parse(content, path)
        return InitialWeights(label, checkpoint.validated_weights, checkpoint.spec.classes)
    # A bare file names no classes. Its heads are taken for the dataset's, or else for the pretrained model's.
    published = build.pretrained_classes(config, spec.network) or []
    classes = published if published and len(published) != len(spec.classes) else None
    return InitialWeights(label, state_dict_in(content, path), classes)


def _initial_checkpoint(config: Config) -> Checkpoint | None:
    """None also where `init_from` names a bare file of weights."""
    if config.init_from is None:
        return None
    content = read_tensor_file(path := local_copy(config.init_from))
    return Checkpoint.parse(content, path) if is_detfit(content) else None


def _trained_on_so_far(resumed: Checkpoint | None, config: Config) -> list[str]:
    if resumed is not None:
        return resumed.trained_on or []
    initial = _initial_checkpoint(config)
    return (initial.training_images() if initial else None) or []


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
