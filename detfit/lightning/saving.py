"""Writing checkpoints so that a kill or a full disk never costs the one before."""

from pathlib import Path
from typing import Any, BinaryIO

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from detfit.storage import atomic_write, cannot_write


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own writes through the system's temp folder, where a kill can destroy the previous file."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        if "://" in str(path):  # an object store shows a file only once it is whole
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        try:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(Path(path)) as file:
                self.write(checkpoint, file)
        except (OSError, RuntimeError) as error:  # torch wraps a failed write in a RuntimeError
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise cannot_write(Path(path), cause) from error

    def write(self, checkpoint: dict[str, Any], file: BinaryIO) -> None:
        torch.save(checkpoint, file)
