"""What `SafeDDP` and the strategy of detfit's own trainer both add to `DDPStrategy`."""

from typing import TYPE_CHECKING, Any

from detfit.distributed import collectives, private

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy
else:
    DDPStrategy = object  # the class that mixes this in names the real one


class CountingMixin(DDPStrategy):
    """Counts the collectives that Lightning and DDP make, so that the watchdog can tell who waits for whom."""

    def configure_ddp(self) -> None:
        with collectives.counted(), private.on_current_stream():
            super().configure_ddp()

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
