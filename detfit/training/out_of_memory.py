"""Turning an allocation failure into a message that says how to go on."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from detfit.data.batches import Share
from detfit.distributed import collectives
from detfit.errors import DetfitError
from detfit.messages import command_line, listing
from detfit.training.job import Job


@contextmanager
def explained(job: Job, step: int, share: Share, split: str = "train") -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "can't allocate memory" not in str(error):
            raise
        names = [job.dataset.splits[split].name(position) for batch in share.batches for position in batch.positions]
        raise DetfitError(
            f"Rank {collectives.rank()} ran out of memory at step {step}, on the {split} images {listing(names, 16)}. "
            + _remedy(job, max(map(len, share.batches), default=1))
        ) from error


def _remedy(job: Job, pass_size: int) -> str:
    config = job.config
    if pass_size == 1:
        return "One image at a time is already too much. Start a run with a smaller image_size or model."
    if config.exact or config.loss_group_size:
        key = "loss_group_size" if config.loss_group_size else "micro_batch_size"
        return f"Here {key} is part of the recipe, so start a run with {key}={pass_size // 2}."
    smaller = f"micro_batch_size={pass_size // 2}"
    if not any((job.run_dir / "checkpoints").glob("*.ckpt")):
        return f"Nothing is saved yet. Run the command again with {smaller}, which gives the same result."
    return f"Smaller passes give the same result:\n  {command_line('train', f'resume={job.run_dir}', smaller)}"
