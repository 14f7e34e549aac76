"""The size of a rank's forward passes: larger while its GPU has room, and smaller once memory has run out.

Every size gives the same step, and the same collectives. So each rank decides alone.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from detfit.config.schema import Config
from detfit.datasets.index import Split
from detfit.distributed import collectives
from detfit.errors import DetfitError
from detfit.loading.batches import RankBatch
from detfit.messages import listing, logger, warn_from_any_rank
from detfit.structures.batches import Batch
from detfit.training.guards import Guard, Verdict
from detfit.training.step import StepResult
from detfit.training.tracking.recorder import Recorder

_STEPS_BEFORE_GROWING = 20
_PLANNED_SHARE = 0.75  # of a GPU's memory; the rest is for larger and denser images


def gpu_headroom() -> float:
    """How many times the most memory that this rank has used so far would fit on its GPU."""
    free, _ = torch.cuda.mem_get_info()
    return (free + torch.cuda.memory_reserved()) / torch.cuda.max_memory_allocated()


@dataclass
class OutOfMemoryGuard(Guard):
    """Each split has its own size. A halved one doubles again after a while, since one dense image is often the cause.

    `headroom` is None on a CPU, where larger passes are no faster.
    """

    config: Config
    splits: Mapping[str, Split]
    recorder: Recorder
    headroom: Callable[[], float] | None
    _sizes: dict[str, int] = field(default_factory=dict)  # of the splits that have run out
    _pause: int = _STEPS_BEFORE_GROWING // 2
    _grows_at: int = 0
    _unrecorded: list[dict[str, Any]] = field(default_factory=list)
    _share: int = 0  # this rank's images in the latest step

    def __post_init__(self) -> None:
        self._usual = {"train": self.config.loss_group_size or self.config.pass_size, "val": self.config.pass_size}

    @property
    def grows(self) -> bool:
        """Whether the loader should leave a rank's share whole. Not where the images of a pass affect each other."""
        config = self.config
        is_free = config.micro_batch_size == "auto" and not config.loss_group_size and config.batch_norm != "live"
        return is_free and self.headroom is not None

    def passes(self, item: RankBatch, split: str) -> list[Batch]:
        if split == "train":
            self._share = sum(map(len, item.batches))
        return [part for batch in item.batches for part in batch.parts(self._sizes.get(split, self._usual[split]))]

    def shrink(self, batch: Batch, split: str, step: int, cause: str) -> DetfitError | None:
        """After a pass on `batch` has run out. Returns the error to end with, if passes cannot get smaller."""
        config, names = self.config, [self.splits[split].name(position) for position in batch.positions]
        what = f"Rank {collectives.rank()} ran out of memory at step {step}, on the {split} images {listing(names, 16)}"
        smaller = len(batch) // 2
        if not smaller:
            return DetfitError(
                f"{what}. One image at a time is already too much. Resume with gradient_checkpointing=true or on a "
                f"device with more memory, or start a run with a smaller image_size or model. torch said: {cause}"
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
            self._sizes = {split: 2 * size for split, size in self._sizes.items() if 2 * size < self._usual[split]}
            self._grows_at = result.step + self._pause
        if self.grows and self._usual["train"] < self._share and not self._sizes:
            self._grow(result.step)
        return None

    def _grow(self, step: int) -> None:
        """In one leap, since `compile=true` needs a graph for each size. The weights' memory counts as if it grew."""
        assert self.headroom is not None
        size, room = self._usual["train"], _PLANNED_SHARE * self.headroom()
        while size < self._share and room >= 2:
            size, room = 2 * size, room / 2
        if size > self._usual["train"]:
            self._usual["train"] = size
            logger.info(f"The GPU has room, so rank 0 goes on with passes of {min(size, self._share)} images.")
            self.recorder.add_event(step, "larger_passes", pass_size=min(size, self._share))
