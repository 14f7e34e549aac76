import hashlib
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch.distributed as dist

import detfit
from detfit.distributed.activity import Activity
from detfit.distributed.heartbeat import Heartbeat, HeartbeatSource
from detfit.distributed.watchdog import RankStatus, Watchdog, diagnose, observe


def beat(count, progress, collectives):
    return Heartbeat(count, progress, collectives, 1, "validation", "", "host", 1, 0.0)


def test_a_rank_that_waited_long_is_not_blamed_in_the_moment_it_is_overtaken():
    statuses = [RankStatus(), RankStatus()]
    for second in range(10):
        observe(statuses, [beat(second, progress=second, collectives=3), beat(second, progress=0, collectives=4)], 1.0)
        assert diagnose(statuses, limit=4) is None
    verdicts = []
    for second in range(10, 15):
        observe(statuses, [beat(second, progress=10, collectives=6), beat(second, progress=0, collectives=4)], 1.0)
        verdicts.append(diagnose(statuses, limit=4))
    assert verdicts[:4] == [None] * 4 and "Rank 1 is stuck" in verdicts[4].message


def test_only_rank_0_reads_every_heartbeat_and_still_all_hear_of_a_signal_and_a_hang():
    store, keys_read, hangs = dist.HashStore(), Counter(), {}

    class Counting:
        set, compare_set = store.set, store.compare_set

        def __init__(self, rank):
            self.rank = rank

        def multi_get(self, keys):
            keys_read[self.rank] = len(keys)
            return store.multi_get(keys)

    activities = [Activity() for _ in range(16)]
    activities[9].stop_signal = 15
    with ExitStack() as running:
        for rank, activity in enumerate(activities):
            activity.collectives = int(rank != 5)
            on_hang = lambda hang, rank=rank: hangs.update({rank: hang.message})  # noqa: E731
            running.enter_context(Watchdog(Counting(rank), 16, 1.5, on_hang, rank, activity))
        deadline = time.monotonic() + 20
        while len(hangs) < 16 and time.monotonic() < deadline:
            time.sleep(0.05)
    assert keys_read == {0: 18} | dict.fromkeys(range(1, 16), 3)
    assert [activity.stop_signal for activity in activities] == [15] * 16
    assert [re.findall(r"Rank (\d+) is", hangs[rank]) for rank in range(16)] == [["5"]] * 16


def one_native_call():
    hashlib.pbkdf2_hmac("sha256", b"", b"", 1_500_000)


def many_calls():
    for _ in range(100):
        (lambda: hashlib.pbkdf2_hmac("sha256", b"", b"", 15_000))()


@pytest.mark.parametrize(
    ("work", "on_gpu", "progresses"),
    [(one_native_call, True, False), (many_calls, True, True), (one_native_call, False, True)],
)
def test_cpu_use_within_one_call_is_no_progress_where_it_may_be_a_wait_for_the_gpu(
    monkeypatch, work, on_gpu, progresses
):
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: on_gpu)
    monkeypatch.setattr("detfit.distributed.heartbeat._BUSY_WINDOW_SECONDS", 0.02)
    activity = Activity()
    activity.enter("set-up", long_call=True)

    def progress_in_the_middle():
        source, seen = HeartbeatSource(activity), []
        for _ in range(6):
            time.sleep(0.025)
            seen.append(source.next().progress)
        return seen[-1] > seen[1]

    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(progress_in_the_middle)
        while not found.done():
            work()
    assert found.result() == progresses


def test_every_explicit_collective_is_in_one_file():
    collective = re.compile(r"\b(dist|distributed|strategy)\.(all_\w+|barrier|broadcast\w*|gather\w*|reduce\w*)\(")
    package = Path(detfit.__file__).parent
    assert [path.name for path in package.rglob("*.py") if collective.search(path.read_text())] == ["collectives.py"]
