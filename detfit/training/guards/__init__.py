"""Checks after each step. A guard only returns a verdict; `RunController.after_step` acts on it."""

from typing import NamedTuple

from detfit.errors import DetfitError
from detfit.loading.batches import RankBatch
from detfit.training.step import StepResult


class Verdict(NamedTuple):
    """End the run with `error`. Save it first, unless its state is no longer worth resuming."""

    error: DetfitError
    save: bool = True


class Guard:
    def flags(self, item: RankBatch) -> dict[str, bool]:
        """What this rank alone has noticed. A name that is true on any rank is in `StepResult.flags` on all."""
        return {}

    def check(self, result: StepResult) -> Verdict | None:
        """Runs on every rank. Collectives and the verdict may depend only on what is equal on all of them."""
        raise NotImplementedError
