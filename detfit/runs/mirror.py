"""A copy of a run folder at an fsspec URL, and reading checkpoints from URLs."""

import hashlib
import io
import json
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from detfit.errors import OutageError, UserError
from detfit.messages import logger
from detfit.runs.checkpoints import BEST, LAST, read_checkpoint
from detfit.runs.folder import POSITION, RECORDS
from detfit.runs.identity import IDENTITY, Contents, Identity, require_empty_or_own
from detfit.runs.lease import LEASE_PREFIX, Lease
from detfit.runs.records import SYSTEM
from detfit.runs.state import Position
from detfit.runs.store import Store, file_name, is_url
from detfit.storage import OUTPUT_MARKER, PARTIAL_SUFFIX, cache_folder

_CHECKPOINTS = (f"checkpoints/{BEST}", f"checkpoints/{LAST}")
_NO_WORK = (IDENTITY, IDENTITY + PARTIAL_SUFFIX, "lost+found")
_CHOOSE_ANOTHER = "Set save.mirror to a new or empty place."


class Mirror:
    """A copy of a run folder in a store. It is complete at every moment.

    A file gets its name only once it is whole. The records go before the checkpoints, since a resume drops rows that
    are too new, and the best checkpoint before the last, which refers to it.
    """

    def __init__(self, url: str, on_block: Callable[[], None] = lambda: None) -> None:
        self.url, self._store = url, Store(url, on_block)
        self._uploaded: dict[str, tuple[int, ...]] = {}

    def run(self) -> Identity | None:
        """The run that has claimed it, though that may have saved nothing yet."""
        names = self._store.names()
        if OUTPUT_MARKER in names:
            return None  # a run folder, which is nobody's mirror
        if IDENTITY in names:
            return self._stored_identity()
        for name in reversed(_CHECKPOINTS):  # a mirror of format 1 has only these to tell
            if SYSTEM in names and self._store.version(name):
                return read_checkpoint(local_copy(f"{self.url.rstrip('/')}/{name}")).run
        return None

    def position(self) -> Position | None:
        """Of its checkpoint, or None if it has none."""
        if (content := self._store.read(POSITION)) is not None:
            return Position(*json.loads(content))
        return Position(0, 0, 0) if any(self._store.version(name) for name in _CHECKPOINTS) else None

    def has(self, position: Position) -> bool:
        """A bucket's rules may have deleted its large files since."""
        return self.position() == position and self._store.version(_CHECKPOINTS[-1]) is not None

    def contents(self) -> Contents:
        """The claim of a job that has saved nothing counts as empty. If that job is alive, its lease says so."""
        names = [name for name in self._store.names() if not name.startswith(LEASE_PREFIX)]
        if OUTPUT_MARKER in names:
            return Contents(self._stored_identity(), names)
        run = self.run()
        is_claim_only = set(names) <= set(_NO_WORK) and (run is not None or IDENTITY not in names)
        return Contents() if is_claim_only else Contents(run, names)

    def require_own(self, run: Identity) -> None:
        found = self.contents()
        if OUTPUT_MARKER in found.files and found.run == run:
            raise UserError(f"The mirror {self.url} is a run folder, and not a copy of one. {_CHOOSE_ANOTHER}")
        require_empty_or_own(f"The mirror {self.url}", found, run, _CHOOSE_ANOTHER)

    def claim(self, run: Identity, position: Position, lease: Lease) -> None:
        """Take it for a job whose run has come as far as `position`."""
        self.require_own(run)
        if lease.acquire(self._store):
            self._uploaded.clear()
            self.require_own(run)  # the job that was waited for may have written more
        if (there := self.position()) and there > position:
            raise UserError(
                f"The mirror {self.url} has this run at step {there.step}, which step {position.step} would overwrite. "
                f"Go on from there with resume=auto save.mirror={self.url}, or choose another save.mirror."
            )
        if self._stored_identity() != run:
            self._store.upload(io.BytesIO(run.to_json()), IDENTITY)

    def upload(self, folder: Path, run: Identity, position: Position, lease: Lease) -> None:
        """`position` is that of the folder's last checkpoint, or of an earlier one."""
        self.claim(run, position, lease)
        with ExitStack() as held:
            files: dict[str, BinaryIO] = {}
            # An open file stays as it is while the run saves again. This order keeps each as new as those it needs.
            for name in reversed((*RECORDS, *_CHECKPOINTS)):
                with suppress(FileNotFoundError):
                    files[name] = held.enter_context((folder / name).open("rb"))
            if _CHECKPOINTS[-1] not in files or Identity.from_json((folder / IDENTITY).read_bytes()) != run:
                raise OutageError(f"{folder} no longer has the run's checkpoint.")
            for name, file in reversed(files.items()):
                status = os.fstat(file.fileno())
                if self._uploaded.get(name) != (version := (status.st_ino, status.st_size, status.st_mtime_ns)):
                    self._push(file, name, lease)
                    self._uploaded[name] = version
        self._push(io.BytesIO(json.dumps(position).encode()), POSITION, lease)

    def download(self, folder: Path) -> None:
        logger.info(f"Fetching the run from {self.url}.")
        # The checkpoints come first, so that the records reach as far even if a job is writing.
        for name in reversed((IDENTITY, *RECORDS, *_CHECKPOINTS)):
            if self._store.version(name):
                self._store.download(name, folder / name)

    def _stored_identity(self) -> Identity | None:
        return Identity.from_json(self._store.read(IDENTITY) or b"")

    def _push(self, file: BinaryIO, name: str, lease: Lease) -> None:
        """A disk may be mounted over the mirror at any time. The lease is then gone, and the next try claims again."""
        if self._store.read(lease.name) is None:
            raise OutageError(f"{self.url} has changed during an upload.")
        self._store.upload(file, name)


def local_copy(location: str) -> Path:
    """A path as it is. The file at a URL is fetched into the cache, and for a mirror's URL its best checkpoint."""
    if not is_url(location):
        return Path(location)
    store = Store(location)
    for name in ("", *_CHECKPOINTS):
        if version := store.version(name):
            key = hashlib.sha256(f"{location} {name} {version}".encode()).hexdigest()[:32]
            copy = cache_folder() / "downloads" / key / file_name(name or location)
            if not copy.exists():
                store.download(name, copy)
            return copy
    raise UserError(f"{location} is neither a file nor the mirror of a run. Check the URL.")
