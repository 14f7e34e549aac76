"""The data module. Each rank loads its own part of the step plan, so Lightning must not add a sampler."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass

from lightning.pytorch import LightningDataModule

from detfit.data.batches import RankBatch
from detfit.data.plan import Timeline
from detfit.distributed.activity import Activity
from detfit.inference.validation import Validation


class DetectionData(LightningDataModule):
    def __init__(
        self, stream: Generator[RankBatch, None, None], timeline: Timeline, validation: Validation, activity: Activity
    ) -> None:
        """`stream` has the rest of the run: it starts at the next unseen step, and prefetches across epochs."""
        super().__init__()
        self._stream, self._timeline, self._validation, self._activity = stream, timeline, validation, activity

    def train_dataloader(self) -> "_RestOfEpoch":
        """Lightning asks anew for each epoch."""
        assert self.trainer is not None
        steps = self._timeline.first_step(self.trainer.current_epoch + 1) - self.trainer.global_step
        return _RestOfEpoch(self._stream, steps, self._activity)

    def val_dataloader(self) -> Validation:
        return self._validation

    def transfer_batch_to_device(self, batch: RankBatch, device: object, dataloader_idx: int) -> RankBatch:
        """Micro-batches move one at a time. Lightning would move the whole step at once."""
        return batch

    def teardown(self, stage: str) -> None:
        self._stream.close()


@dataclass
class _RestOfEpoch:
    stream: Iterator[RankBatch]
    steps: int
    activity: Activity

    def __len__(self) -> int:
        return max(1, self.steps)

    def __iter__(self) -> Iterator[RankBatch]:
        for _ in range(len(self)):
            self.activity.enter("loading")
            # With no step left, an empty item takes Lightning to the validation that the last start did not finish.
            yield next(self.stream) if self.steps else RankBatch()
