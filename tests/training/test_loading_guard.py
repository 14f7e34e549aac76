from types import SimpleNamespace

import pytest

from detfit.distributed.activity import Activity
from detfit.training.guards.loading import LoadingGuard


def warned_at(waits, messages):
    """The steps that warn, when each works for a second and waits as given."""
    activity, events = Activity(), []
    guard = LoadingGuard(2, activity, SimpleNamespace(add_event=lambda step, *_, **__: events.append(step)))
    for step, wait in enumerate(waits, 1):
        activity.seconds["loading"] += wait
        activity.seconds["forward pass"] += 1
        flags = {name for name, raised in guard.flags(None).items() if raised}
        assert guard.check(SimpleNamespace(step=step, flags=flags)) is None
    assert len(messages) == len(events)
    return events


@pytest.mark.parametrize("waits", [[0.2] * 1000, [60] + [0] * 50, [0, 1, 1] + [0] * 50])
def test_a_short_wait_or_a_slow_start_is_let_pass(waits, messages):
    assert warned_at(waits, messages) == []


def test_over_a_fifth_is_said_once_with_the_remedy(messages):
    assert warned_at([0.5] * 100, messages) == [9]
    assert "waits for data 33% of its time. Raise data.workers from 2" in messages[0]


def test_a_disk_that_turns_slow_late_is_noticed_soon(messages):
    (step,) = warned_at([0] * 10_000 + [0.5] * 500, messages)
    assert 10_000 < step < 10_400
