"""Smaller forward passes on a rank that has run out of memory. They give the same step."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from detfit.config.schema import Config
from detfit.datasets.index import Split
from detfit.distributed import collectives
from detfit.errors import DetfitError
from detfit.loading.batches import RankBatch
from detfit.messages import listing, warn_from_any_rank
from detfit.structures.batches import Batch
from detfit.training.guards import Guard, Verdict
from detfit.training.step import StepResult
from detfit.training.tracking.recorder import Recorder

_STEPS_BEFORE_GROWING = 20


@dataclass
class OutOfMemoryGuard(Guard):
    """Each split has its own size. It doubles again after a while, since one dense image is often the cause."""

    config: Config
    splits: Mapping[str, Split]
    recorder: Recorder
    _sizes: dict[str, int] = field(default_factory=dict)  # of the splits that have run out
    _pause: int = _STEPS_BEFORE_GROWING // 2
    _grows_at: int = 0
    _unrecorded: list[dict[str, Any]] = field(default_factory=list)

    def passes(self, item: RankBatch, split: str) -> list[Batch]:
        return [part for batch in item.batches for part in batch.parts(self._sizes.get(split, len(batch)))]

    def shrink(self, batch: Batch, split: str, step: int) -> DetfitError | None:
        """After a pass on `batch` has run out. Returns the error to end with, if passes cannot get smaller."""
        config, names = self.config, [self.splits[split].name(position) for position in batch.positions]
        what = f"Rank {collectives.rank()} ran out of memory at step {step}, on the {split} images {listing(names, 16)}"
        smaller = len(batch) // 2
        if not smaller:
            return DetfitError(
                f"{what}. One image at a time is already too much. Resume with gradient_checkpointing=true or on a "
                "device with more memory, or start a run with a smaller image_size or model."
            )
        if config.exact or (config.loss_group_size and split == "train"):
            key = "loss_group_size" if config.loss_group_size and split == "train" else "micro_batch_size"
            return DetfitError(f"{what}. Here {key} is part of the recipe, so start a run with {key}={smaller}.")
        if config.micro_batch_size != "auto":
            return DetfitError(f"{what}. Set micro_batch_size={smaller} or auto, which gives the same result.")
        warn_from_any_rank(f"{what}. It goes on with passes of {smaller}, which gives the same result.")
        self._sizes[split], self._pause = smaller, 2 * self._pause
        self._grows_at = step + self._pause
        self._unrecorded.append({"step": step, "rank": collectives.rank(), "images": names, "pass_size": smaller})
        return None

    def flags(self, item: RankBatch) -> dict[str, bool]:
        return {"smaller passes": bool(self._unrecorded)}

    def check(self, result: StepResult) -> Verdict | None:
        if "smaller passes" in result.flags:
            for note in (note for notes in collectives.all_gather(self._unrecorded) for note in notes):
                self.recorder.add_event(event="out_of_memory", **note)
            self._unrecorded.clear()
        if result.step >= self._grows_at:
            self._sizes = {split: 2 * size for split, size in self._sizes.items() if 2 * size < self.config.pass_size}
            self._grows_at = result.step + self._pause
        return None
