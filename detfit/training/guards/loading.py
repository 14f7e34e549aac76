"""Noticing a run that waits for its data."""

from collections import Counter

from detfit.distributed import collectives
from detfit.distributed.activity import Activity
from detfit.loading.batches import RankBatch
from detfit.messages import logger
from detfit.training.guards import Guard
from detfit.training.step import StepResult
from detfit.training.tracking.recorder import Recorder

_MOST_SHARE = 0.2
_LEAST_STEPS, _LEAST_SECONDS = 8, 3.0  # less than this is a hiccup
_WINDOW_SECONDS = 300  # so that a disk which turns slow is noticed late in a run too


class LoadingGuard(Guard):
    """Warns once when a rank spends over a fifth of its time waiting for its next step. It never ends a run."""

    def __init__(self, workers: int | None, activity: Activity, recorder: Recorder) -> None:
        self._workers, self._activity, self._recorder = workers, activity, recorder
        self._before: Counter[str] | None = None
        self._steps, self._share, self._warned = 0, 0.0, False

    def flags(self, item: RankBatch) -> dict[str, bool]:
        now = Counter(self._activity.seconds)
        seconds = now - (self._before or now)
        if self._before is None or seconds.total() > _WINDOW_SECONDS:  # the first step's wait is the workers' start
            self._before, self._steps = now, 0
        self._steps += 1
        lasting = self._steps > _LEAST_STEPS and seconds["loading"] > _LEAST_SECONDS
        self._share = seconds["loading"] / seconds.total() if lasting else 0.0
        return {"waits for data": self._share > _MOST_SHARE and not self._warned}

    def check(self, result: StepResult) -> None:
        if "waits for data" not in result.flags:
            return
        self._warned, shares = True, collectives.all_gather(self._share)
        workers = "Set data.workers" if self._workers is None else f"Raise data.workers from {self._workers}"
        logger.warning(
            f"Rank {shares.index(max(shares))} waits for data {max(shares):.0%} of its time. {workers} to the cores "
            "that a rank can spare, or ask for more cores. If they are idle, copy the images to a local disk. Images "
            "far larger than image_size load faster once they are scaled down."
        )
        self._recorder.add_event(result.step, "waits for data", share=round(max(shares), 2))
