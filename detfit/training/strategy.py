"""Lightning's DDP strategy, for ranks that are already running and connected."""

import inspect
from typing import Any

from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel

from detfit.distributed.activity import activity
from detfit.distributed.rank import Seat
from detfit.training.checkpoints import AtomicCheckpointIO


class SeatedDDP(DDPStrategy):
    """Counts Lightning's own collectives for the watchdog."""

    def __init__(self, seat: Seat) -> None:
        # No buffer changes in training, and the broadcast would hang a validation whose shards are uneven.
        options = inspect.signature(DistributedDataParallel).parameters
        no_buffer_sync: dict[str, Any] = {
            "forward_sync_buffers" if "forward_sync_buffers" in options else "broadcast_buffers": False
        }
        super().__init__(
            parallel_devices=[seat.device] * seat.topology.local_ranks,
            cluster_environment=_SeatEnvironment(seat),
            checkpoint_io=AtomicCheckpointIO(),
            gradient_as_bucket_view=True,
            **no_buffer_sync,
        )

    def configure_ddp(self) -> None:
        with activity.collective():
            super().configure_ddp()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with activity.collective("training step"):  # in its second step, DDP broadcasts the order of its buckets
            return super().training_step(*args, **kwargs)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        with activity.collective():
            super().barrier(*args, **kwargs)

    def broadcast(self, *args: Any, **kwargs: Any) -> Any:
        with activity.collective():
            return super().broadcast(*args, **kwargs)

    def reduce(self, *args: Any, **kwargs: Any) -> Any:
        with activity.collective():
            return super().reduce(*args, **kwargs)


class _SeatEnvironment(ClusterEnvironment):
    creates_processes_externally = True
    main_address = "unused"  # the process group exists before Lightning looks
    main_port = 0

    def __init__(self, seat: Seat) -> None:
        self._seat = seat

    @staticmethod
    def detect() -> bool:
        return False

    def world_size(self) -> int:
        return self._seat.topology.ranks

    def global_rank(self) -> int:
        return self._seat.rank.number

    def local_rank(self) -> int:
        return self._seat.rank.local_number

    def node_rank(self) -> int:
        return self._seat.rank.node

    def set_world_size(self, size: int) -> None:
        """The seat has it."""

    def set_global_rank(self, rank: int) -> None:
        """The seat has it."""
