"""Keeping `save.mirror` up to date from rank 0, while the run goes on."""

import threading
from contextlib import suppress
from pathlib import Path

from detfit.distributed.retry import RetryPolicy
from detfit.errors import OutageError
from detfit.runs.background import Background
from detfit.runs.identity import Identity
from detfit.runs.lease import RENEW_SECONDS, Lease
from detfit.runs.mirror import Mirror
from detfit.runs.state import Position
from detfit.runs.store import Store


class Uploader:
    """A store that is slower than the saves skips some of them."""

    def __init__(self, url: str, run_dir: Path, run: Identity, lease: Lease, retries: RetryPolicy) -> None:
        self._run_dir, self._run, self._lease, self._retries = run_dir, run, lease, retries
        self._background = Background(f"The mirror {url}")
        self._mirror = Mirror(url, self._note_block)
        self._saves: list[Position] = []
        self._uploaded = self._blocks_sent = self._most_blocks_sent = 0
        self._finished = threading.Event()
        threading.Thread(target=self._renew_lease, name="lease", daemon=True).start()

    def add(self, saved: Position) -> None:
        self._saves.append(saved)
        self._background.add(self._upload)

    def catch_up(self, saved: Position) -> None:
        """For a checkpoint of an earlier start, which the mirror may or may not have got."""

        def upload_if_behind() -> None:
            self._mirror.require_own(self._run)
            if not self._mirror.has(saved):
                self._mirror.upload(self._run_dir, self._run, saved, self._lease)

        self._background.add(upload_if_behind)

    def finish(self) -> str | None:
        """Returns what the mirror lacks, if anything."""
        is_complete = self._background.wait(self._retries.seconds, self._retries.activity)
        self._background.close()
        self._finished.set()
        if is_complete:
            return None
        return f"The mirror {self._mirror.url} lacks the last checkpoint: {self._background.cause.rstrip('.')}."

    def _upload(self) -> None:
        if self._uploaded < (count := len(self._saves)):
            self._blocks_sent = 0
            self._mirror.upload(self._run_dir, self._run, self._saves[count - 1], self._lease)
            self._uploaded, self._most_blocks_sent = count, 0

    def _note_block(self) -> None:
        """An upload that keeps breaking off at the same place makes no progress."""
        self._blocks_sent += 1
        if self._blocks_sent > self._most_blocks_sent:
            self._most_blocks_sent = self._blocks_sent
            self._background.note_progress()

    def _renew_lease(self) -> None:
        store = Store(self._mirror.url)  # its own, so that a long upload does not hold it up
        while not self._finished.wait(RENEW_SECONDS):
            with suppress(OutageError):
                self._lease.renew(store)
