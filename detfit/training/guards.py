"""Checks after each step. They act on what all ranks agreed on, so their collectives are made by all or by none."""

from collections import defaultdict
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from detfit.data.batches import Share
from detfit.data.intake import refuse_too_many_unreadable
from detfit.distributed import collectives
from detfit.errors import DetfitError, UserError
from detfit.messages import listing, logger
from detfit.training.agreement import StepOutcome
from detfit.training.module import DetectionModule
from detfit.training.recorder import record_event


class StepGuard(Callback):
    def __init__(self, module: DetectionModule) -> None:
        self.module = module

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Share, batch_idx: int) -> None:
        if self.module.outcome is not None:
            self.check(trainer, self.module.outcome, batch)

    def check(self, trainer: Trainer, outcome: StepOutcome, share: Share) -> None:
        raise NotImplementedError


class NonFiniteGuard(StepGuard):
    """Names the images of a skipped step, and counts such steps in a row."""

    def check(self, trainer: Trainer, outcome: StepOutcome, share: Share) -> None:
        state, job = self.module.state, self.module.job
        if outcome.agreement.finite:
            state.nonfinite_streak = 0
        if not outcome.diverged:
            return
        state.nonfinite_streak += 1
        own = [(position, bool(loss.isfinite())) for position, loss in outcome.image_losses]
        images = [item for part in collectives.all_gather(own) for item in part]
        culprits = [position for position, finite in images if not finite]
        names = [job.dataset.splits["train"].name(position) for position in culprits or dict(images)]
        what = "loss" if culprits else "gradient"
        logger.warning(f"Step {trainer.global_step} is skipped: the {what} is not finite on {listing(names, 16)}.")
        record_event(job, trainer, "skipped", images=names)


class UnreadableGuard(StepGuard):
    """Names images that fail to decode. Their steps go on without them, until there are too many."""

    def check(self, trainer: Trainer, outcome: StepOutcome, share: Share) -> None:
        if not outcome.agreement.votes.report_unreadable:
            return
        known, job = self.module.state.unreadable, self.module.job
        split = job.dataset.splits["train"]
        for position, why in (item for part in collectives.all_gather(share.unreadable) for item in part.items()):
            if (name := split.name(position)) not in known:
                known.append(name)
                logger.warning(f"Skipping {name}, which cannot be read: {why}")
                record_event(job, trainer, "unreadable", image=name, reason=why)
        at_intake = job.dataset.problems.skipped_images
        try:
            refuse_too_many_unreadable(
                at_intake + len(known), at_intake + len(split), job.config.data.max_unreadable, known
            )
        except UserError as error:
            self.module.abort = error


class DriftGuard(StepGuard):
    """DDP assumes that the ranks hold the same weights, and never looks. This looks."""

    def check(self, trainer: Trainer, outcome: StepOutcome, share: Share) -> None:
        every = self.module.config.guards.checksum_every_steps
        if trainer.global_step % every and trainer.global_step != self.module.job.timeline.total_steps:
            return
        named = dict(self.module.model.named_parameters())
        # Integer sums of the bits have no rounding, and see any changed value.
        sums = torch.stack([p.detach().float().view(torch.int32).sum() for p in named.values()]).tolist()
        by_rank = collectives.all_gather(sums)
        if apart := [name for name, *values in zip(named, *by_rank, strict=True) if len(set(values)) > 1]:
            groups = defaultdict(list)
            for rank, values in enumerate(by_rank):
                groups[tuple(values)].append(rank)
            raise DetfitError(
                f"The weights have drifted apart by step {trainer.global_step}: the ranks {listing(groups.values())} "
                f"differ in {listing(apart)}. Look for a model or callback that changes weights itself."
            )
