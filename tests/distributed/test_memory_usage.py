import math
import random

import pytest

from detfit.distributed.memory_usage import MB, HostLimits, Trend
from tests.helpers import write_text


def rates(megabytes_at, steps=3000):
    trend, noise, found = Trend(), random.Random(0), []
    for step in range(steps):
        trend.add(step, (megabytes_at(step) + noise.uniform(0, 20)) * MB)
        if step % 5 == 0 and (rate := trend.growth_per_second()):
            found.append(rate / MB)
    return found


@pytest.mark.parametrize(
    "healthy",
    [
        lambda step: 1000,
        lambda step: 1000 - 600 * math.exp(-step / 10),
        lambda step: 1000 + 2000 * (step % 97 == 0),
        lambda step: 1000 + 2000 * (step > 700),
        lambda step: 1000 + 5 * (step % 8),
    ],
    ids=["flat", "warm-up", "heavy batches", "one jump", "saw teeth"],
)
def test_no_growth_is_seen_in(healthy):
    assert rates(healthy) == []


@pytest.mark.parametrize(("start", "rate"), [(0, 5), (0, 0.1), (1500, 1)])
def test_steady_growth_is_seen_with_its_rate(start, rate):
    assert rates(lambda step: 1000 + rate * max(0, step - start))[-1] == pytest.approx(rate, rel=0.1)


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "usage"),
    [
        ("0::/job/step", "job", "memory.max", "memory.current"),
        ("4:cpu,memory:/job/step", "memory/job", "memory.limit_in_bytes", "memory.usage_in_bytes"),
    ],
)
def test_a_parent_cgroups_limit_counts_and_cached_files_do_not(tmp_path, membership, folder, limit, usage):
    for name, text in {
        limit: "1000",
        usage: "999",
        "memory.stat": "anon 1\ninactive_file 9",
        f"step/{limit}": "max",
    }.items():
        write_text(tmp_path / folder / name, text)
    headroom = HostLimits(write_text(tmp_path / "cgroup", membership), tmp_path).tightest()
    assert (headroom.name, headroom.share) == ("the cgroup's limit", 0.99)
