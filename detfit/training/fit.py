"""A rank's training run, from its job to its result."""

import logging
import warnings

from lightning.pytorch import Trainer

from detfit.distributed.activity import activity
from detfit.distributed.rank import Seat
from detfit.models.build import checkpoint_activations, rebuild_detector, resize_for
from detfit.training.conductor import Conductor
from detfit.training.guards import DriftGuard, NonFiniteGuard, UnreadableGuard
from detfit.training.job import Job, TrainResult
from detfit.training.lightning_private import leave_signals_alone, seek
from detfit.training.loaders import DetectionData
from detfit.training.loggers import build_callbacks, build_loggers
from detfit.training.memory_guard import MemoryGuard
from detfit.training.module import DetectionModule
from detfit.training.precision import configure_kernels, resolve_precision
from detfit.training.probe import probe
from detfit.training.progress import Progress
from detfit.training.strategy import SeatedDDP

_INTENDED = (
    ".*in eval mode at the start of training",  # frozen BatchNorm
    ".*GPU available but not used",
    ".*The `srun` command is available",
    r".*isinstance\(treespec, LeafSpec\)",
    "This DataLoader will create",
)


def fit(job: Job, seat: Seat) -> TrainResult:
    config = job.config
    quieten_lightning()
    configure_kernels(config.exact)
    precision = resolve_precision(config, seat.device.type == "cuda")
    with activity.during("set-up", patient=True):
        model = rebuild_detector(config, job.blueprint, job.weights).to(seat.device)
        job.weights.clear()
        if config.gradient_checkpointing:
            checkpoint_activations(model)
        module = DetectionModule(job, model, precision)
        resize = resize_for(config, job.blueprint, model.pad_multiple)
        if seat.is_first:
            probe(model, config, resize, precision, seat.device)
        guards = [NonFiniteGuard(module), UnreadableGuard(module), DriftGuard(module), MemoryGuard(module, seat)]
        trainer = Trainer(
            accelerator=seat.device.type,
            strategy=SeatedDDP(seat),
            num_nodes=seat.topology.nodes,
            max_epochs=config.epochs,
            callbacks=[*build_callbacks(config), *guards, Progress(module), Conductor(module)],
            logger=(seat.is_first and build_loggers(config, job.run_dir, job.first_step)) or False,
            default_root_dir=job.run_dir,
            use_distributed_sampler=False,
            reload_dataloaders_every_n_epochs=1,
            inference_mode=False,  # Lightning would use it on NCCL only, where CPU tests cannot see its faults
            num_sanity_val_steps=0,
            log_every_n_steps=1,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
    leave_signals_alone(trainer)
    seek(trainer, job.first_step, job.state.epochs_closed)
    trainer.fit(
        module.train(), datamodule=DetectionData(job, seat, resize), ckpt_path=job.checkpoint, weights_only=True
    )
    return TrainResult.of(job.run_dir, trainer.global_step, module.state, config.epochs)


def quieten_lightning() -> None:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in _INTENDED:
        warnings.filterwarnings("ignore", message)
