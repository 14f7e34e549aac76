"""Writing the trainer's checkpoints."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from detfit.errors import UserError
from detfit.messages import listing
from detfit.storage import atomic_write, cannot_write


class WeightsOnlyCheckpointIO(TorchCheckpointIO):
    """Writes no checkpoint that could run code, and never costs the one before.

    Lightning's own writes through the system's temp folder, where a kill can destroy the previous file.
    """

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        try:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(Path(path)) as file:
                torch.save(checkpoint, file)
                file.flush()
                _require_weights_only(file.name)
        except (OSError, RuntimeError) as error:  # torch wraps a failed write in a RuntimeError
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise cannot_write(Path(path), cause) from error


def _require_weights_only(path: str) -> None:
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
        raise UserError(
            f"A callback or the model put {listing(unsafe)} into the checkpoint, which could then not be opened "
            "safely. Make its state_dict return only tensors and plain Python values."
        )
