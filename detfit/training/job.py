"""What every rank is handed, and what a run carries from step to step."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from detfit.config.schema import Config
from detfit.data.dataset import Dataset
from detfit.data.plan import Sharing, Timeline
from detfit.messages import command_line
from detfit.models.build import Blueprint


@dataclass
class RunState:
    """Besides the step, the weights and the optimiser, all that a checkpoint needs. It is equal on all ranks."""

    epochs_closed: int = 0  # an epoch closes after its validation, which a resume therefore neither loses nor repeats
    best_score: float | None = None
    best_step: int | None = None
    stale_validations: int = 0
    stopped_early: bool = False
    ema_updates: int = 0
    loss_scale: float = 2.0**16  # fp16 only
    steps_at_loss_scale: int = 0
    nonfinite_streak: int = 0
    unreadable: list[str] = field(default_factory=list)
    last_validation: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    config: Config
    typed_keys: list[str]
    dataset: Dataset
    fingerprint: dict[str, Any]
    blueprint: Blueprint
    timeline: Timeline
    weights: dict[str, Tensor]
    state: RunState
    first_step: int = 0
    checkpoint: Path | None = None

    @property
    def run_dir(self) -> Path:
        assert self.config.run_dir is not None
        return Path(self.config.run_dir)


def sharing_for(config: Config, ranks: int) -> Sharing:
    if config.loss_group_size is not None:
        return Sharing(ranks, config.loss_group_size, whole_passes=True)
    return Sharing(ranks, config.micro_batch_size, whole_passes=config.exact)


def how_to_resume(run_dir: Path, step: int) -> str:
    return f"Saved at step {step}. Go on with:\n  {command_line('train', f'resume={run_dir}')}"


def monitored_key(config: Config) -> str:
    monitor = config.val.monitor or ("segm_ap" if config.model.masks else "bbox_ap")
    return f"val/{monitor}" if monitor.startswith(("bbox_", "segm_")) else monitor


@dataclass(frozen=True)
class TrainResult:
    """How a run stands when `train` returns."""

    run_dir: Path
    step: int
    finished: bool
    best_score: float | None
    metrics: dict[str, float]  # of the latest validation

    @property
    def best_checkpoint(self) -> Path:
        return self.run_dir / "checkpoints" / "best.ckpt"

    @property
    def last_checkpoint(self) -> Path:
        return self.run_dir / "checkpoints" / "last.ckpt"

    @classmethod
    def of(cls, run_dir: Path, step: int, state: RunState, epochs: int) -> "TrainResult":
        finished = state.stopped_early or state.epochs_closed >= epochs
        return cls(run_dir, step, finished, state.best_score, state.last_validation)
