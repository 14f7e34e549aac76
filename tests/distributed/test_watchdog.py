from detfit.distributed.heartbeat import Beat
from detfit.distributed.watchdog import RankView, diagnose, observe


def beat(count, progress, collectives):
    return Beat(count, progress, collectives, 1, "validation", 0, "", "host", 1, 0.0)


def test_a_rank_that_waited_long_is_not_blamed_in_the_moment_it_is_overtaken():
    views = [RankView(), RankView()]
    for second in range(10):
        observe(views, [beat(second, progress=second, collectives=3), beat(second, progress=0, collectives=4)], 1.0)
        assert diagnose(views, limit=4) is None
    verdicts = []
    for second in range(10, 15):
        observe(views, [beat(second, progress=10, collectives=6), beat(second, progress=0, collectives=4)], 1.0)
        verdicts.append(diagnose(views, limit=4))
    assert verdicts[:4] == [None] * 4 and "Rank 1 is stuck" in verdicts[4]
