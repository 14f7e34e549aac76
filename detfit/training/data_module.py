"""The data module. Each rank loads its own part of the step plan, so Lightning must not add a sampler."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

from lightning.pytorch import LightningDataModule

from detfit.distributed.activity import Activity
from detfit.errors import DetfitError
from detfit.inference.validation import Validation
from detfit.loading.batches import RankBatch
from detfit.loading.step_plan import Timeline


class DetectionData(LightningDataModule):
    def __init__(
        self,
        stream: Generator[RankBatch, None, None],
        timeline: Timeline,
        validation: Validation,
        validation_is_due: Callable[[int, int], bool],
        activity: Activity,
    ) -> None:
        """`stream` has the rest of the run: it starts at the next unseen step, and prefetches across epochs."""
        super().__init__()
        self._stream, self._timeline, self._validation, self._activity = stream, timeline, validation, activity
        self._validation_is_due = validation_is_due

    def train_dataloader(self) -> "_RestOfEpoch":
        """Lightning asks anew for each epoch."""
        assert self.trainer is not None
        step, epoch = self.trainer.global_step, self.trainer.current_epoch
        steps = self._timeline.first_step(epoch + 1) - step
        return _RestOfEpoch(self._stream, steps, not steps or self._validation_is_due(step, epoch), self._activity)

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
    unfinished: bool  # the last start ended between a step and what follows it
    activity: Activity

    def __len__(self) -> int:
        return self.unfinished + self.steps

    def __iter__(self) -> Iterator[RankBatch]:
        if self.unfinished:
            yield RankBatch()  # which makes no step, and takes Lightning to the validation
        for _ in range(self.steps):
            self.activity.enter("loading")
            try:
                item = next(self.stream)
            except DetfitError as error:  # the step takes it to all ranks, which then save
                item = RankBatch(failure=error)
            yield item
