from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from detfit.config.compose import compose
from detfit.datasets.demo import write_shapes
from detfit.datasets.intake import load_dataset
from detfit.loading.step_plan import Sharding, StepPlan, Timeline, steps_per_epoch
from tests.helpers import load


@settings(derandomize=True, database=None)
@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 9), st.booleans())
def test_ranks_share_out_every_slot_once_and_evenly(images, ranks, pass_size, whole):
    sharding = Sharding(ranks, pass_size, whole)
    passes = [slots for rank in range(ranks) for slots in sharding.passes(images, rank)]
    assert [slot for slots in passes for slot in slots] == list(range(images))
    assert all(0 < len(slots) <= pass_size for slots in passes)
    if whole:
        assert passes == Sharding(1, pass_size, True).passes(images, 0)
    else:
        assert max(sharding.images_by_rank(images)) - min(sharding.images_by_rank(images)) <= 1


def epoch(plan, number, steps):
    return [position for step in range(number * steps, (number + 1) * steps) for position in plan.images(step)]


def test_an_epoch_uses_every_image_in_an_order_set_by_seed_and_epoch(shapes):
    split = load(shapes).splits["train"]
    assert steps_per_epoch(split, 4) == 4
    plan, twin, other = (StepPlan(split, seed, 4, Timeline(4, 9)) for seed in (0, 0, 1))
    orders = [epoch(plan, number, 4) for number in range(3)]
    assert all(sorted(order) == list(range(14)) for order in orders)
    assert orders[0] != orders[1] != epoch(other, 1, 4)
    assert epoch(twin, 2, 4) == orders[2]


def test_weights_repeat_one_source_and_rotate_through_another(tmp_path):
    write_shapes(tmp_path / "a", train=3, val=1)
    write_shapes(tmp_path / "b", train=12, val=1)
    split = load_dataset(compose(["data.sources=[{root:a,weight:2},{root:b,weight:0.25}]"]).config.data).splits["train"]
    plan = StepPlan(split, 0, 3, Timeline(steps_per_epoch(split, 3), 4))
    assert np.bincount(split.images.sources[epoch(plan, 0, 3)]).tolist() == [6, 3]
    uses = Counter(position for number in range(4) for position in epoch(plan, number, 3))
    assert [uses[position] for position in range(15)] == [8] * 3 + [1] * 12
