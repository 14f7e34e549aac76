"""Rank 0's writes to the run folder, which wait for a disk that is full, read-only or away."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from detfit.distributed.patience import Patience
from detfit.errors import OutageError
from detfit.messages import logger
from detfit.runs.checkpoints import CheckpointFolder
from detfit.storage import writing_to


@dataclass(frozen=True)
class RunDisk:
    run_dir: Path
    patience: Patience

    def write(self, write: Callable[[], object]) -> None:
        def attempt() -> None:
            with writing_to(self.run_dir):
                write()

        try:
            self.patience.retry(attempt)
        except OutageError:
            with writing_to(self.run_dir):
                if self.run_dir.exists():
                    raise
                # Only now: on a disk that is just unmounted, the new folder would be hidden once that is back.
                CheckpointFolder(self.run_dir).path.mkdir(parents=True)
            logger.warning(f"{self.run_dir} was deleted. The run goes on in a new one, without its earlier files.")
            attempt()
