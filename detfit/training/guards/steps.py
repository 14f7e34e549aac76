"""Guards against steps that are not finite, images that cannot be read, and ranks that drift apart."""

from dataclasses import dataclass

from torch import nn

from detfit.datasets.index import Split
from detfit.datasets.sources import refuse_too_many_unreadable
from detfit.distributed import collectives
from detfit.distributed.drift import find_drift
from detfit.errors import DetfitError, UserError
from detfit.loading.batches import RankBatch
from detfit.messages import listing, logger
from detfit.runs.state import RunState
from detfit.training.guards import Guard, Verdict
from detfit.training.step import StepResult
from detfit.training.tracking.recorder import Recorder


@dataclass
class NonFiniteGuard(Guard):
    """Names the images of a skipped step, and ends the run after `limit` such steps in a row."""

    limit: int
    split: Split
    state: RunState
    recorder: Recorder

    def check(self, result: StepResult) -> Verdict | None:
        if not result.skipped:
            self.state.nonfinite_streak = 0
        if not result.diverged:
            return None
        self.state.nonfinite_streak += 1
        own = [(position, bool(loss.isfinite())) for position, loss in result.image_losses]
        images = [item for part in collectives.all_gather(own) for item in part]
        culprits = [position for position, finite in images if not finite]
        names = [self.split.name(position) for position in culprits or dict(images)]
        what = "loss" if culprits else "gradient"
        logger.warning(f"Step {result.step} is skipped: the {what} is not finite on {listing(names, 16)}.")
        self.recorder.add_event(result.step, "skipped", images=names)
        message = (
            f"The loss or its gradient was not finite in {self.state.nonfinite_streak} steps in a row, up to step "
            f"{result.step}. Check the images named above, or start again with a lower optim.lr. If the precision is "
            "16-mixed, resume with trainer.precision=32-true."
        )
        return Verdict(DetfitError(message), save=False) if self.state.nonfinite_streak >= self.limit else None


@dataclass
class UnreadableGuard(Guard):
    """Names images that fail to decode. Their steps go on without them, until there are more than `limit`."""

    limit: int
    split: Split
    skipped_at_intake: int
    state: RunState
    recorder: Recorder

    def flags(self, item: RankBatch) -> dict[str, bool]:
        return {"unreadable": bool(item.unreadable)}

    def check(self, result: StepResult) -> Verdict | None:
        if "unreadable" not in result.flags:
            return None
        known, earlier = self.state.unreadable, self.skipped_at_intake
        for position, why in (item for part in collectives.all_gather(result.unreadable) for item in part.items()):
            if (name := self.split.name(position)) not in known:
                known.append(name)
                logger.warning(f"Skipping {name}, which cannot be read: {why}")
                self.recorder.add_event(result.step, "unreadable", image=name, reason=why)
        try:
            refuse_too_many_unreadable(earlier + len(known), earlier + len(self.split), self.limit, known)
        except UserError as error:
            return Verdict(error)
        return None


@dataclass
class DriftGuard(Guard):
    """Ends a run whose ranks no longer hold the same weights."""

    every_steps: int
    last_step: int
    model: nn.Module

    def check(self, result: StepResult) -> Verdict | None:
        if result.step % self.every_steps and result.step != self.last_step:
            return None
        error = find_drift(dict(self.model.named_parameters()), result.step)
        return Verdict(error, save=False) if error else None
