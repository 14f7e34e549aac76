"""Logs memory, warns of steady growth and says where it is, and saves the run before the kernel kills it."""

from typing import TYPE_CHECKING, Any

from lightning_utilities.core.rank_zero import rank_zero_warn

from detfit.distributed import collectives
from detfit.distributed.memory import MemoryMonitor
from detfit.errors import DetfitError, UserError
from detfit.plugins.saving import save_last

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer


class MemoryGuardMixin:
    """Logs `memory/*`, and warns of a process whose memory grows steadily. It works under any strategy.

    Args:
        every_seconds: How often the memory of all ranks and loader workers is added up and logged.
        fraction: At this share of the machine's memory, a cgroup's limit or `limit_mb`, the run is saved as
            `last.ckpt` and ends with a `DetfitError`.
        limit_mb: For one node's ranks and workers together.
    """

    def __init__(self, every_seconds: float = 10, fraction: float = 0.95, limit_mb: float | None = None) -> None:
        if not 0 < fraction <= 1 or (limit_mb is not None and not limit_mb > 0):
            raise UserError("MemoryGuard needs a fraction above 0 and up to 1, and a limit_mb above 0 or None.")
        self.every_seconds, self.fraction, self.limit_mb = every_seconds, fraction, limit_mb

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        device = pl_module.device
        self._monitor = MemoryMonitor(self.every_seconds, self.fraction, self.limit_mb, trainer.node_rank, device)

    def on_train_batch_end(self, trainer: "Trainer", *_: Any) -> None:
        if not collectives.count_ranks(self._monitor.sample())[0]:
            return
        report = self._monitor.measure()
        for logger in trainer.loggers:
            logger.log_metrics({f"memory/{name}": mb for name, mb in report.megabytes.items()}, trainer.global_step)
        for growth in report.growth:
            rank_zero_warn(str(growth))
        if report.nearly_full:
            raise DetfitError(f"{report.nearly_full} Free some, or use fewer loader workers. {save_last(trainer)}")

    def on_train_end(self, *_: Any) -> None:
        del self._monitor  # a launcher that spawns pickles the callbacks
