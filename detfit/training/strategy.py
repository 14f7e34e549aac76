"""Lightning's DDP strategy, for ranks that are already running and connected."""

import inspect
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel

from detfit.distributed import collectives
from detfit.distributed.counting import CountingMixin
from detfit.distributed.rank import RankContext
from detfit.models.pretrained import read_tensor_file
from detfit.training.checkpoint_io import WeightsOnlyCheckpointIO
from detfit.training.tracking.disk import RunDisk


class ConnectedDDP(CountingMixin, DDPStrategy):
    def __init__(self, context: RankContext, disk: RunDisk) -> None:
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
        self._disk = disk

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        if self.is_global_zero:
            self._disk.write(partial(super().save_checkpoint, checkpoint, filepath, storage_options))

    def load_checkpoint(self, checkpoint_path: str | Path, *_: Any, **__: Any) -> dict[str, Any]:
        """Other ranks need no access to the run folder."""
        return collectives.broadcast(read_tensor_file(Path(checkpoint_path)) if self.is_global_zero else None)

    @property
    def launcher(self) -> None:
        """Even with no process to start, Lightning's would change the thread count, on which `exact` depends."""
