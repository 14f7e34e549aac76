"""Lightning's DDP strategy, for ranks that are already running and connected."""

import inspect
from typing import Any

from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch.nn.parallel import DistributedDataParallel

from detfit.distributed.rank import RankContext
from detfit.lightning.counting import CountingDDP
from detfit.runs.checkpoints import WeightsOnlyCheckpointIO


class ConnectedDDP(CountingDDP):
    def __init__(self, context: RankContext) -> None:
        # No buffer changes in training, and the broadcast would hang a validation whose shards are uneven.
        options = inspect.signature(DistributedDataParallel).parameters
        no_buffer_sync: dict[str, Any] = {
            "forward_sync_buffers" if "forward_sync_buffers" in options else "broadcast_buffers": False
        }
        super().__init__(
            parallel_devices=[context.device] * context.topology.local_ranks,
            cluster_environment=TorchElasticEnvironment(),  # reads the variables that `connected` has set
            checkpoint_io=WeightsOnlyCheckpointIO(),
            gradient_as_bucket_view=True,
            **no_buffer_sync,
        )

    @property
    def launcher(self) -> None:
        """Even with no process to start, Lightning's would change the thread count, on which `exact` depends."""
