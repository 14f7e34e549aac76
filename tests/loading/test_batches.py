import pickle
from dataclasses import replace

import pytest

from detfit.loading.batches import TrainingBatches
from detfit.loading.buckets import choose_buckets
from detfit.loading.samples import SampleReader
from detfit.loading.step_plan import Sharding, StepPlan, Timeline
from detfit.structures.geometry import Resize
from tests.helpers import load, tiny_config


@pytest.fixture
def batches(shapes):
    split, augment = load(shapes).splits["train"], tiny_config().augment
    plan = StepPlan(split, 0, 2, Timeline(7, 100))
    return TrainingBatches(
        SampleReader(split, True, True), plan, Sharding(1, 1, False), 0, Resize("longest", 384), augment, 0
    )


def test_masks_add_little_to_what_a_worker_sends(batches):
    items = [batches[step].batches[0] for step in range(7)]
    assert sum(len(target) for batch in items for target in batch.targets) > 7
    sent = sum(len(pickle.dumps(batch.to("cpu"))) for batch in items)
    assert sent < 1.05 * sum(batch.images.nbytes for batch in items)


def test_buckets_change_only_the_padding_and_are_the_same_on_every_rank(batches):
    bucketed = batches.with_buckets(3, first_step=0)
    assert replace(batches, sharding=Sharding(2, 1, False), rank=1).with_buckets(3, 0).buckets == bucketed.buckets
    pairs = [(batches[step].batches[0], bucketed[step].batches[0]) for step in range(300, 330)]
    assert len({padded.images.shape for _, padded in pairs}) <= 3 < len({plain.images.shape for plain, _ in pairs})
    for plain, padded in pairs:
        height, width = plain.images.shape[2:]
        assert padded.images[..., :height, :width].equal(plain.images) and padded.images.sum() == plain.images.sum()


def test_buckets_go_where_they_save_most_and_none_is_useless():
    needed = [(32, 64)] * 9 + [(64, 32)] * 5 + [(32, 32)]
    assert choose_buckets(needed, (96, 96), 3) == [(32, 64), (64, 32), (96, 96)]
    assert choose_buckets(needed, (96, 96), 9) == [(32, 32), (32, 64), (64, 32), (96, 96)]
