"""Lightning's DDP strategy, for ranks that are already running and connected."""

import inspect
from typing import Any

from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel

from detfit.distributed import collectives
from detfit.distributed.rank import RankContext
from detfit.runs.checkpoints import AtomicCheckpointIO


class ConnectedDDP(DDPStrategy):
    """Counts Lightning's own collectives for the watchdog."""

    def __init__(self, context: RankContext) -> None:
        # No buffer changes in training, and the broadcast would hang a validation whose shards are uneven.
        options = inspect.signature(DistributedDataParallel).parameters
        no_buffer_sync: dict[str, Any] = {
            "forward_sync_buffers" if "forward_sync_buffers" in options else "broadcast_buffers": False
        }
        super().__init__(
            parallel_devices=[context.device] * context.topology.local_ranks,
            cluster_environment=TorchElasticEnvironment(),  # reads the variables that `connected` has set
            checkpoint_io=AtomicCheckpointIO(),
            gradient_as_bucket_view=True,
            **no_buffer_sync,
        )

    @property
    def launcher(self) -> None:
        """Even with no process to start, Lightning's would change the thread count, on which `exact` depends."""

    def configure_ddp(self) -> None:
        with collectives.counted():
            super().configure_ddp()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with collectives.counted("training step"):  # in its second step, DDP broadcasts the order of its buckets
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
