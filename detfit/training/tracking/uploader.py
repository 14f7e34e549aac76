"""Keeping `save.mirror` up to date from rank 0, behind the run's back."""

from pathlib import Path

from detfit.distributed.patience import Patience
from detfit.messages import logger
from detfit.runs.background import Background
from detfit.runs.mirror import Mirror
from detfit.runs.state import Position


class Uploader:
    """A store that is slower than the saves skips some of them."""

    def __init__(self, url: str, run_dir: Path, patience: Patience) -> None:
        self._mirror, self._run_dir, self._patience = Mirror(url), run_dir, patience
        self._background = Background(f"The mirror {url}")
        self._saves: list[Position] = []
        self._uploaded = 0

    def add(self, saved: Position) -> None:
        self._saves.append(saved)
        self._background.add(self._upload)

    def finish(self) -> None:
        if not self._background.wait(self._patience.seconds, self._patience.activity):
            logger.warning(f"The mirror is behind {self._run_dir}. Keep that folder: a resume brings the mirror up.")

    def _upload(self) -> None:
        if self._uploaded < (count := len(self._saves)):
            self._mirror.upload(self._run_dir, self._saves[count - 1])
            self._uploaded = count
