"""The memory monitor as a guard: its flag travels in the step's all-reduce, and its findings go into the report."""

from dataclasses import dataclass

from detfit.distributed.memory import MemoryMonitor
from detfit.errors import BrokenJobError
from detfit.loading.batches import RankBatch
from detfit.messages import logger
from detfit.training.guards import Guard, Verdict
from detfit.training.step import StepResult
from detfit.training.tracking.recorder import Recorder


@dataclass
class MemoryUseGuard(Guard):
    monitor: MemoryMonitor
    recorder: Recorder

    def flags(self, item: RankBatch) -> dict[str, bool]:
        return {"memory": self.monitor.sample()}

    def check(self, result: StepResult) -> Verdict | None:
        if "memory" not in result.flags:
            return None
        megabytes, growing, nearly_full = self.monitor.measure()
        self.recorder.add_event(result.step, "memory", **{name: round(mb, 1) for name, mb in megabytes.items()})
        self.recorder.logger.log_metrics({f"memory/{name}": mb for name, mb in megabytes.items()}, result.step)
        for growth in growing:
            logger.warning(str(growth))
            self.recorder.add_event(result.step, "growth", process=growth.process, mb_per_minute=growth.mb_per_minute)
        advice = "Free some, or lower data.workers or micro_batch_size."
        return Verdict(BrokenJobError(f"{nearly_full} {advice}", "memory was nearly full")) if nearly_full else None
