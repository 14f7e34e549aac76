"""A user's dataset that augments by itself."""

from contextlib import ExitStack

import pytest
import torch

from detfit.config.compose import compose
from detfit.config.objects import overrides_for
from detfit.datasets.intake import load_dataset
from detfit.errors import UserError
from detfit.loading.batches import TrainingBatches
from detfit.loading.own_datasets import read_own_dataset
from detfit.loading.samples import SampleReader
from detfit.loading.step_plan import Sharding, StepPlan, Timeline
from detfit.structures.geometry import Resize
from harness import TINY


class Wandering:
    """A white square at a random place, on a picture that lies or stands."""

    def __len__(self):
        return 4

    def __getitem__(self, index):
        x, y, stands = (int(torch.randint(most, ())) for most in (20, 20, 2))
        image = torch.full((3, 64, 32) if stands else (3, 32, 64), index, dtype=torch.uint8)
        image[:, y : y + 12, x : x + 12] = 255
        return image, {"boxes": [[x, y, x + 12, y + 12]], "labels": [1]}


@pytest.fixture
def config_for():
    with ExitStack() as held:
        yield (
            lambda items: (
                compose([*TINY, "augment=none", *held.enter_context(overrides_for({"data": {"train": items}}))]).config
            )
        )


def test_it_draws_anew_in_each_step_and_alike_on_any_rank(config_for):
    config = config_for(Wandering())
    split = load_dataset(config.data, with_validation=False, read_own=read_own_dataset).splits["train"]

    def boxes(step, ranks):
        plan, sharding, found = StepPlan(split, 0, 4, Timeline(1, 5)), Sharding(ranks, 1, whole_passes=False), {}
        for rank in range(ranks):
            reader = SampleReader(split, True)
            for batch in TrainingBatches(reader, plan, sharding, rank, Resize("longest", 64), config.augment, 0)[
                step
            ].batches:
                x1, y1, x2, y2 = found[batch.positions[0]] = tuple(batch.targets[0].boxes[0].tolist())
                assert (
                    x2 - x1 == y2 - y1
                    and batch.images[0, :, int(y1 + 2) : int(y2 - 2), int(x1 + 2) : int(x2 - 2)].min() == 255
                )
        return found

    assert len({boxes(step, 1)[0] for step in range(5)}) == 5
    assert boxes(3, 1) == boxes(3, 2)
    # What is scored stays as it was indexed.
    assert SampleReader(split, True).image(0).getpixel(tuple(split.objects.boxes[0, :2].astype(int))) == (255,) * 3


def test_nothing_is_held_out_of_a_dataset_that_does_not_repeat_itself(config_for):
    class Counting(Wandering):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(self.reads)

    with pytest.raises(UserError, match=r"scored against another truth. Give a data\.val\.dataset"):
        load_dataset(config_for(Counting()).data, read_own=read_own_dataset)
