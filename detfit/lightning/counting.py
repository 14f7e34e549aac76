"""The DDP strategy under both `SafeDDP` and detfit's own trainer."""

from typing import Any

from lightning.pytorch.strategies import DDPStrategy

from detfit.distributed import collectives
from detfit.lightning import private


class CountingDDP(DDPStrategy):
    """Counts the collectives that Lightning and DDP make, so that the watchdog can tell who waits for whom."""

    def configure_ddp(self) -> None:
        with collectives.counted():
            private.wrap(self)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with collectives.counted("training_step"):  # DDP broadcasts buffers here, and once the order of its buckets
            return super().training_step(*args, **kwargs)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        with collectives.counted():
            super().barrier(*args, **kwargs)

    def broadcast(self, *args: Any, **kwargs: Any) -> Any:
        with collectives.counted():
            return super().broadcast(*args, **kwargs)

    def reduce(self, *args: Any, **kwargs: Any) -> Any:
        with collectives.counted():
            return super().reduce(*args, **kwargs)

    def all_gather(self, *args: Any, **kwargs: Any) -> Any:
        with collectives.counted():
            return super().all_gather(*args, **kwargs)
