"""Rank 0's writes to the run folder, which wait for a disk that is full, read-only or away."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from detfit.distributed.retry import RetryPolicy
from detfit.errors import OutageError
from detfit.messages import logger
from detfit.runs.checkpoints import CheckpointFolder
from detfit.runs.folder import require_own_folder, write_identity
from detfit.runs.identity import IDENTITY, Identity
from detfit.runs.locks import mark_as_output
from detfit.storage import writing_to


@dataclass(frozen=True)
class RunDisk:
    run_dir: Path
    run: Identity
    retries: RetryPolicy

    def write(self, write: Callable[[], object]) -> None:
        def attempt() -> None:
            with writing_to(self.run_dir):
                self._require_own()
                write()

        try:
            self.retries.call(attempt)
        except OutageError:
            with writing_to(self.run_dir):
                if self.run_dir.exists():
                    raise
                # Only now: on a disk that is just unmounted, the new folder would be hidden once that is back.
                self.run_dir.mkdir(parents=True)
            logger.warning(f"{self.run_dir} was deleted. The run goes on in a new one, without its earlier files.")
            attempt()

    def _require_own(self) -> None:
        """The folder may have been deleted, and its name given to another run."""
        require_own_folder(self.run_dir, self.run, "This run's own folder was moved or deleted, so it ends here.")
        if not (self.run_dir / IDENTITY).exists():
            write_identity(self.run_dir, self.run)
            mark_as_output(self.run_dir)
            CheckpointFolder(self.run_dir).path.mkdir(exist_ok=True)
