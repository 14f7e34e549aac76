"""The one small all-reduce of a step, through which the ranks come to every decision together."""

import math
import signal
from dataclasses import astuple, dataclass, fields

import torch
from torch import Tensor

from detfit.distributed import collectives
from detfit.distributed.activity import activity


@dataclass
class Votes:
    """What a rank would like to happen after this step. One vote is enough."""

    save: bool = False
    measure_memory: bool = False
    report_unreadable: bool = False
    terminate: bool = False
    interrupt: bool = False


@dataclass(frozen=True)
class Agreement:
    """Equal on all ranks."""

    loss: float
    gradient_norm: float
    votes: Votes

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.gradient_norm)

    @property
    def stop_signal(self) -> int:
        return signal.SIGINT if self.votes.interrupt else signal.SIGTERM if self.votes.terminate else 0


@dataclass(frozen=True)
class StepOutcome:
    """What the guards and the recorder look at after a step."""

    agreement: Agreement
    lr: float
    diverged: bool  # not finite, and not because the loss scale was too high
    image_losses: list[tuple[int, Tensor]]  # this rank's, with their positions


def agree(loss_part: Tensor, gradient_norm: Tensor, votes: Votes) -> Agreement:
    """Also the step's one read from the device. All ranks clip by rank 0's norm, so that rounding cannot part them."""
    votes.interrupt = activity.stop_signal == signal.SIGINT
    votes.terminate = bool(activity.stop_signal)
    norm = gradient_norm if collectives.rank() == 0 else torch.zeros_like(gradient_norm)
    ballot = torch.tensor(astuple(votes), dtype=torch.float32).to(norm.device, non_blocking=True)
    loss, norm_value, *counts = collectives.sum_and_read(torch.cat([torch.stack([loss_part, norm]).float(), ballot]))
    return Agreement(
        loss, norm_value, Votes(**{f.name: count > 0 for f, count in zip(fields(Votes), counts, strict=True)})
    )
