"""What a run carries from step to step, and how it stands at the end."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class Position(NamedTuple):
    """Orders the checkpoints of one run, also two of one step on either side of its validation."""

    step: int
    epochs_closed: int
    validated_step: int


@dataclass
class RunState:
    """Besides the step, the weights and the optimiser, all that a checkpoint needs. It is equal on all ranks."""

    epochs_closed: int = 0  # an epoch closes after its validation, which a resume therefore neither loses nor repeats
    validated_step: int = 0  # of the latest validation within an epoch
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

    def position(self, step: int) -> Position:
        return Position(step, self.epochs_closed, self.validated_step)

    def is_finished(self, epochs: int) -> bool:
        return self.stopped_early or self.epochs_closed >= epochs


@dataclass(frozen=True)
class TrainResult:
    """How a run stands when `train` returns."""

    run_dir: Path
    step: int
    finished: bool
    best_score: float | None
    metrics: dict[str, float]  # of the latest validation
    best_step: int | None = None  # 0 if training has not improved on the model that it started from

    @property
    def best_checkpoint(self) -> Path:
        return self.run_dir / "checkpoints" / "best.ckpt"

    @property
    def last_checkpoint(self) -> Path:
        return self.run_dir / "checkpoints" / "last.ckpt"

    @classmethod
    def of(cls, run_dir: Path, step: int, state: RunState, epochs: int) -> "TrainResult":
        return cls(run_dir, step, state.is_finished(epochs), state.best_score, state.last_validation, state.best_step)
