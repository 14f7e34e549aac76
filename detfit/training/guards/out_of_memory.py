"""Turning an allocation failure into a message that says how to go on."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from detfit.config.schema import Config
from detfit.data.batches import RankBatch
from detfit.data.index import Split
from detfit.distributed import collectives
from detfit.errors import DetfitError
from detfit.messages import command_line, listing
from detfit.runs.checkpoints import CheckpointFolder


@dataclass
class OutOfMemoryAdvice:
    config: Config
    splits: Mapping[str, Split]

    @contextmanager
    def on_failure(self, item: RankBatch, split: str, step: int) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "can't allocate" not in str(error):
                raise
            names = listing([self.splits[split].name(p) for batch in item.batches for p in batch.positions], 16)
            raise DetfitError(
                f"Rank {collectives.rank()} ran out of memory at step {step}, on the {split} images {names}. "
                + self._remedy(max(map(len, item.batches), default=1))
            ) from error

    def _remedy(self, pass_size: int) -> str:
        config = self.config
        if pass_size == 1:
            return "One image at a time is already too much. Start a run with a smaller image_size or model."
        if config.exact or config.loss_group_size:
            key = "loss_group_size" if config.loss_group_size else "micro_batch_size"
            return f"Here {key} is part of the recipe, so start a run with {key}={pass_size // 2}."
        smaller = f"micro_batch_size={pass_size // 2}"
        if not CheckpointFolder(Path(str(config.run_dir))).files():
            return f"Nothing is saved yet. Run the command again with {smaller}, which gives the same result."
        return f"Smaller passes give the same result:\n  {command_line('train', f'resume={config.run_dir}', smaller)}"
