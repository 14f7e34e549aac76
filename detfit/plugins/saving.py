"""Saving a checkpoint without harm to any other."""

import os
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import fsspec
import torch

from detfit.storage import atomic_write

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def local_path(path: str | Path) -> Path | None:
    """As Lightning reads `path`, with `~` and `file://`. None for a remote store."""
    filesystem, stripped = fsspec.core.url_to_fs(str(path))
    return Path(stripped) if isinstance(filesystem, fsspec.get_filesystem_class("file")) else None


def save_atomically(checkpoint: dict[str, Any], path: Path) -> None:
    """Lightning writes through the system's temp folder, where a kill can destroy the previous file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        torch.save(checkpoint, file)


def save_last(trainer: "Trainer") -> str:
    """Save beside the other checkpoints, and say how to go on. All ranks call this."""
    broadcast = trainer.strategy.broadcast
    trainer.save_checkpoint(path := broadcast(_last_path(trainer) if trainer.is_global_zero else ""))
    return f"Saved at step {trainer.global_step}. Go on with ckpt_path={path!r}."


def _last_path(trainer: "Trainer") -> str:
    """As in `ModelCheckpoint`: the run's own last checkpoint, or else a name that no file has."""
    folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
    own = getattr(trainer.checkpoint_callback, "last_model_path", None)
    filesystem, _ = fsspec.core.url_to_fs(str(folder))
    for version in count():
        path = os.path.join(folder, f"last-v{version}.ckpt" if version else "last.ckpt")  # noqa: PTH118 (may be a URL)
        if not Path(path).is_symlink() and (path == own or not filesystem.exists(path)):
            break
    return path
