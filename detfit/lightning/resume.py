"""Where a fit goes on from a checkpoint that may come from another number of ranks."""

import math
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn

from detfit.lightning import private
from detfit.lightning.loader import GlobalBatchLoader

CHECKPOINT_KEY = "safe_ddp"


@dataclass(frozen=True)
class SavedPosition:
    progress: private.SavedProgress
    epoch_batches: float | None  # None where a stock checkpoint does not show it
    loader_state: dict[str, Any] | None  # of a GlobalBatchLoader

    @classmethod
    def take_from(cls, checkpoint: dict[str, Any]) -> "SavedPosition | None":
        """None for a checkpoint without a position, or one that other loaders keep for themselves."""
        progress = private.saved_progress(checkpoint)
        if progress is None or any("global_batch_position" not in state for state in progress.loader_states):
            return None
        state = progress.loader_states.pop() if progress.loader_states else None  # Lightning loads it only sometimes
        return cls(progress, checkpoint.get(CHECKPOINT_KEY, {}).get("epoch_batches", progress.epoch_batches), state)


def resume(trainer: Trainer, saved: SavedPosition) -> None:
    """Call once Lightning has restored its counters and has its training loader."""
    loader, batches, progress = private.training_loader(trainer), trainer.num_training_batches, saved.progress
    if isinstance(loader, GlobalBatchLoader) and saved.loader_state is not None:
        loader.load_state_dict(saved.loader_state)
        state = loader.state_dict()
        epoch, done = state["global_batch_position"]
        # A checkpoint holds no gradients, so a step that was still accumulating starts again.
        epoch, done = (epoch + 1, 0) if done >= batches else (epoch, done - done % trainer.accumulate_grad_batches)
        loader.load_state_dict(state | {"global_batch_position": [epoch, done]})
        private.restart_at(trainer, epoch, done)
        return
    epoch = progress.epochs_begun
    is_unknown_and_last = saved.epoch_batches is None and epoch == trainer.max_epochs
    is_unchanged = saved.epoch_batches == batches and not isinstance(loader, GlobalBatchLoader)
    if math.isinf(batches) or is_unknown_and_last or is_unchanged:
        return  # as Lightning has it
    private.restart_at(trainer, epoch, 0)
    if saved.epoch_batches != batches:
        rank_zero_warn(_consequences(trainer, epoch, saved.epoch_batches))


def _consequences(trainer: Trainer, epoch: int, before: float | None) -> str:
    now, accumulated = trainer.num_training_batches, trainer.accumulate_grad_batches
    if before:
        change = f"An epoch had {before} batches on each rank and now has {now}, so the batch of a step, over all "
        change += f"ranks, is {before / now:.3g} times as large."
    else:
        change = "It does not show its number of ranks. If that differs, so does the batch of a step, over all ranks."
    if before and trainer.max_epochs is not None and trainer.max_epochs > 0:
        end = trainer.global_step + (trainer.max_epochs - epoch) * math.ceil(now / accumulated)
        change += f" The last epoch ends at step {end}, not {trainer.max_epochs * math.ceil(before / accumulated)}."
    return (
        f"SafeDDP: this checkpoint goes on from the start of epoch {epoch}. {change} The learning rate is unchanged, "
        "and a schedule that counts steps no longer ends with the last epoch. A GlobalBatchLoader avoids all this."
    )
