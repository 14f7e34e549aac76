"""A rank's training run, from its job to its result."""

import logging
import warnings
from collections.abc import Generator
from dataclasses import replace

from lightning.pytorch import Trainer

from detfit.distributed import workers
from detfit.distributed.memory import MemoryMonitor
from detfit.distributed.private import instead_of_signal_handlers
from detfit.distributed.rank import RankContext
from detfit.distributed.retry import RetryPolicy
from detfit.inference.validation import Validation
from detfit.loading.batches import RankBatch, TrainingBatches
from detfit.loading.flip_pairs import flipped_labels
from detfit.loading.step_plan import Sharding, StepPlan, repeats_for
from detfit.loading.strict_reader import StrictReader
from detfit.loading.transforms import build_transforms
from detfit.models.build import checkpoint_activations, rebuild_detector, resize_for
from detfit.models.compiling import compile_layers
from detfit.models.detector import Detector
from detfit.models.precision import allow_tf32, configure_kernels, resolve_precision
from detfit.runs.checkpoints import describe
from detfit.runs.state import TrainResult
from detfit.structures.geometry import Resize
from detfit.training.callbacks import build_callbacks
from detfit.training.controller import RunController
from detfit.training.data_module import DetectionData
from detfit.training.guards.loading import LoadingGuard
from detfit.training.guards.memory import MemoryUseGuard
from detfit.training.guards.out_of_memory import OutOfMemoryGuard, gpu_headroom
from detfit.training.guards.steps import DriftGuard, NonFiniteGuard, UnreadableGuard
from detfit.training.module import DetectionModule
from detfit.training.private import seek, validation_on_request_only
from detfit.training.setup.job import Job
from detfit.training.setup.probe import probe
from detfit.training.strategy import ConnectedDDP
from detfit.training.tracking.checkpointer import Checkpointer
from detfit.training.tracking.delivery import require_delivered
from detfit.training.tracking.disk import RunDisk
from detfit.training.tracking.loggers import build_logger
from detfit.training.tracking.profilers import build_profiler
from detfit.training.tracking.progress import Progress
from detfit.training.tracking.recorder import Recorder
from detfit.training.tracking.uploader import Uploader
from detfit.training.validator import Validator

_INTENDED = (
    ".*in eval mode at the start of training",  # frozen BatchNorm
    ".*GPU available but not used",
    ".*The `srun` command is available",
    r".*isinstance\(treespec, LeafSpec\)",
    "This DataLoader will create",
)


def fit(job: Job, context: RankContext) -> TrainResult:
    config, timeline, activity = job.config, job.timeline, context.activity
    retries = RetryPolicy(config.guards.outage_seconds, activity)
    _quieten_lightning()
    configure_kernels(config.exact)
    precision = resolve_precision(config, context.device.type == "cuda")
    allow_tf32(precision, config.exact, context.device)
    with activity.during("set-up", long_call=True):
        model = rebuild_detector(config, job.spec, job.weights).to(context.device)
        job.weights.clear()
        if config.gradient_checkpointing:
            checkpoint_activations(model)
        resize = resize_for(config, job.spec, model.pad_multiple)
        validation = Validation(job.dataset, "val", job.spec.classes, resize, config, context, config.validates_loss)
        logger = build_logger(config, job.run_dir, job.first_step, context.rank)
        recorder = Recorder(RunDisk(job.run_dir, job.run, retries), logger, job.first_step, activity)
        memory = OutOfMemoryGuard(config, job.dataset.splits, recorder, gpu_headroom if context.topology.gpus else None)
        controller = _controller(job, model, validation, recorder, memory, context)
        module = DetectionModule(
            model, config, precision, timeline.total_steps, job.state, controller, memory, activity
        )
        if context.rank == 0:
            with activity.during("trial step", long_call=not context.topology.gpus):  # a CPU waits busily for a GPU
                probe(model, config, resize, precision, context.device)
        own = build_callbacks(config.callbacks)
        if config.compile:
            compile_layers(model, config.size_buckets is not None, config.exact)
        trainer = Trainer(
            accelerator=context.device.type,
            strategy=ConnectedDDP(context, recorder.disk),
            num_nodes=context.topology.nodes,
            max_epochs=config.epochs,
            callbacks=[*own, Progress(timeline.total_steps), controller.validator, controller.checkpointer, controller],
            logger=logger,
            default_root_dir=job.run_dir,
            use_distributed_sampler=False,
            reload_dataloaders_every_n_epochs=1,
            num_sanity_val_steps=0,
            log_every_n_steps=1,
            enable_progress_bar=False,
            enable_model_summary=False,
            # The controller decides when to validate. These tell stock callbacks where to look for the metrics.
            check_val_every_n_epoch=None if config.val.every_steps else config.val.every_epochs,
            val_check_interval=config.val.every_steps,
            max_time=config.trainer.max_time,  # type: ignore[arg-type]
            profiler=build_profiler(config.trainer.profiler, job.run_dir),
            detect_anomaly=config.trainer.detect_anomaly,
        )
    seek(trainer, job.first_step, job.state.epochs_closed)
    stream = _training_stream(job, resize, context, retries, memory.grows)
    data = DetectionData(stream, timeline, validation, controller.validation_is_due, activity)
    with instead_of_signal_handlers(trainer), validation_on_request_only(trainer):
        trainer.fit(module.train(), datamodule=data, ckpt_path=job.checkpoint, weights_only=True)
    require_delivered(controller.undelivered, job.run_dir, config.save.mirror)
    return TrainResult.of(job.run_dir, trainer.global_step, job.state, config.epochs)


def _controller(
    job: Job,
    model: Detector,
    validation: Validation,
    recorder: Recorder,
    memory: OutOfMemoryGuard,
    context: RankContext,
) -> RunController:
    config, state, train = job.config, job.state, job.dataset.splits["train"]
    memory_settings = config.guards.memory_every_seconds, config.guards.memory_fraction, config.guards.memory_limit_mb
    guards = [
        memory,
        NonFiniteGuard(config.guards.max_nonfinite_steps, train, state, recorder),
        DriftGuard(config.guards.checksum_every_steps, job.timeline.total_steps, model),
        UnreadableGuard(config.data.max_unreadable, train, job.dataset.problems.skipped_images, state, recorder),
        MemoryUseGuard(MemoryMonitor(*memory_settings, context.node, context.device), recorder),
        LoadingGuard(config.data.workers, context.activity, recorder),
    ]
    description = describe(
        job.run, config.plain(), job.typed_keys, job.spec, job.fingerprint, job.trained_on, job.timeline
    )
    mirror = config.save.mirror if context.rank == 0 else None
    uploader = Uploader(mirror, job.run_dir, job.run, job.lease, recorder.disk.retries) if mirror else None
    saved = state.position(job.first_step)
    checkpointer = Checkpointer(
        config.save, description, job.timeline, state, job.dataset, recorder, context.activity, saved, uploader
    )
    validator = Validator(validation)
    return RunController(config, job.timeline, state, recorder, guards, validator, checkpointer, context.activity)


def _training_stream(
    job: Job, resize: Resize, context: RankContext, retries: RetryPolicy, whole_shares: bool
) -> Generator[RankBatch, None, None]:
    config, dataset, split = job.config, job.dataset, job.dataset.splits["train"]
    flipped = flipped_labels(dataset.classes, config.augment)
    reader = StrictReader(split, dataset.apply_exif, config.model.masks, flipped, tiled=bool(resize.tile))
    plan = StepPlan(split, config.seed, config.batch_size, job.timeline, repeats_for(split, config))
    sharding = Sharding.of(config, context.topology.ranks)
    if whole_shares:  # the rank cuts them into passes itself
        sharding = replace(sharding, pass_size=config.batch_size)
    whole_image, transforms = config.tiles.whole_image, build_transforms(config.augment, flipped)
    batches = TrainingBatches(
        reader, plan, sharding, context.rank, resize, config.augment, config.seed, whole_image, transforms
    )
    if config.size_buckets:
        batches = batches.with_buckets(config.size_buckets, job.timeline.origin_step)
    steps = range(job.first_step, job.timeline.total_steps)
    return workers.load(batches, steps, config.data.workers, context.topology, retries)


def _quieten_lightning() -> None:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in _INTENDED:
        warnings.filterwarnings("ignore", message)
