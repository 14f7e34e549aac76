"""Where a fit goes on from a checkpoint that may come from another number of ranks."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lightning_utilities.core.rank_zero import rank_zero_warn

from detfit.plugins import private
from detfit.plugins.loader import GlobalBatchLoader

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


@dataclass(frozen=True)
class SavedPosition:
    progress: private.SavedProgress
    loader_state: dict[str, Any] | None  # of a GlobalBatchLoader

    @classmethod
    def take_from(cls, checkpoint: dict[str, Any]) -> "SavedPosition | None":
        """None for a checkpoint without a position, or one that other loaders keep for themselves."""
        progress = private.saved_progress(checkpoint)
        if progress is None or not all(_is_position(state) for state in progress.loader_states):
            return None
        state = progress.loader_states.pop() if progress.loader_states else None  # Lightning loads it only sometimes
        return cls(progress, state)


def resume(trainer: "Trainer", saved: SavedPosition) -> None:
    """Call once Lightning has restored its counters and has its training loader."""
    loader, batches, progress = private.training_loader(trainer), trainer.num_training_batches, saved.progress
    if not isinstance(loader, GlobalBatchLoader):  # the run goes on as Lightning has it
        if progress.epoch_batches and progress.epoch_batches != batches and 0 < batches < math.inf:
            rank_zero_warn(
                f"SafeDDP: an epoch had {progress.epoch_batches} batches on each rank and now has {batches}. If the "
                "number of ranks has changed, so has the batch of a step, and a schedule that counts steps no longer "
                "ends with the last epoch. A GlobalBatchLoader avoids this."
            )
    elif saved.loader_state is None:
        rank_zero_warn(
            f"SafeDDP: this checkpoint has no GlobalBatchLoader's position, so the run goes on from the start of epoch "
            f"{progress.epochs_begun}."
        )
        private.restart_at(trainer, progress.epochs_begun, 0)
    else:
        loader.load_state_dict(saved.loader_state)
        state = loader.state_dict()
        epoch, done = state["global_batch_position"]
        # A checkpoint holds no gradients, so a step that was still accumulating starts again.
        epoch, done = (epoch + 1, 0) if done >= batches else (epoch, done - done % trainer.accumulate_grad_batches)
        loader.load_state_dict(state | {"global_batch_position": [epoch, done]})
        private.restart_at(trainer, epoch, done)


def _is_position(state: object) -> bool:
    return isinstance(state, dict) and "global_batch_position" in state
