"""A copy of a run folder at an fsspec URL, and reading checkpoints from URLs."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import fsspec

from detfit.errors import OutageError, UserError, first_line
from detfit.messages import logger
from detfit.runs.checkpoints import BEST, LAST
from detfit.runs.folder import CONFIG, FINDINGS
from detfit.runs.records import METRICS, SYSTEM
from detfit.runs.state import Position
from detfit.storage import PARTIAL_SUFFIX, atomic_write, cache_folder

RECORDS = (CONFIG, METRICS, SYSTEM, FINDINGS, "report.html", "mlflow.id", "wandb.id")
_CHECKPOINTS = (f"checkpoints/{BEST}", f"checkpoints/{LAST}")
_POSITION = "position.json"
_EXTRAS = {"s3": "s3", "gs": "gcs", "gcs": "gcs"}
_BLOCK_BYTES = 2**24


class Mirror:
    """It holds a whole run at any moment.

    A file gets its name only once it is whole. The records go before the checkpoints, since a resume drops rows that
    are too new, and the best checkpoint before the last, which refers to it.
    """

    def __init__(self, url: str) -> None:
        self.url = url
        self._store, self._root = _open(url)
        self._uploaded: dict[str, tuple[int, ...]] = {}

    def position(self) -> Position | None:
        """Of its checkpoint, or None if it has none. Raises `OutageError`."""
        with _reaching(self.url):
            with suppress(FileNotFoundError):
                return Position(*json.loads(self._store.cat_file(f"{self._root}/{_POSITION}")))
            found = any(self._store.exists(f"{self._root}/{name}") for name in _CHECKPOINTS)
        return Position(0, 0, 0) if found else None

    def upload(self, folder: Path, position: Position) -> None:
        """`position` is that of the folder's last checkpoint, or of an earlier one."""
        if not self._uploaded and (there := self.position()) and there > position:
            raise UserError(f"it is ahead of this run, at step {there.step}")
        with ExitStack() as held:
            files: dict[str, BinaryIO] = {}
            # An open file stays as it is while the run saves again. This order keeps each as new as those it needs.
            for name in reversed((*RECORDS, *_CHECKPOINTS)):
                with suppress(FileNotFoundError):
                    files[name] = held.enter_context((folder / name).open("rb"))
            for name, file in reversed(files.items()):
                status = os.fstat(file.fileno())
                if self._uploaded.get(name) != (version := (status.st_ino, status.st_size, status.st_mtime_ns)):
                    with self._writing(name) as copy:
                        shutil.copyfileobj(file, copy, _BLOCK_BYTES)
                    self._uploaded[name] = version
        with self._writing(_POSITION) as copy:
            copy.write(json.dumps(position).encode())

    def download(self, folder: Path) -> None:
        logger.info(f"Fetching the run from {self.url}.")
        for name in (*RECORDS, *_CHECKPOINTS):
            with _reaching(self.url), suppress(FileNotFoundError):
                _download(self._store, f"{self._root}/{name}", folder / name)

    @contextmanager
    def _writing(self, name: str) -> Iterator[BinaryIO]:
        path = f"{self._root}/{name}"
        with self._store.open(path + PARTIAL_SUFFIX, "wb") as file:
            yield file
        self._store.mv(path + PARTIAL_SUFFIX, path)


def is_url(location: str) -> bool:
    return "://" in location


def local_copy(location: str) -> Path:
    """A path as it is. The file at a URL is fetched into the cache, and for a mirror's URL its best checkpoint."""
    if not is_url(location):
        return Path(location)
    store, path = _open(location)
    with _reaching(location):
        for candidate in (path, *(f"{path}/{name}" for name in _CHECKPOINTS)):
            if store.isfile(candidate):
                version = hashlib.sha256(f"{location} {store.ukey(candidate)}".encode()).hexdigest()[:32]
                if not (copy := cache_folder() / "downloads" / version / Path(candidate).name).exists():
                    _download(store, candidate, copy)
                return copy
        with suppress(FileNotFoundError):
            store.info(path)  # isfile answers no to any error, also to a lack of credentials
    raise UserError(f"{location} is neither a file nor the mirror of a run. Check the URL.")


def _open(url: str) -> tuple[Any, str]:
    protocol = url.partition("://")[0]
    options = {"auto_mkdir": True} if protocol in ("file", "local") else {}
    try:
        store, path = fsspec.url_to_fs(url, skip_instance_cache=True, use_listings_cache=False, **options)
    except (ImportError, ValueError) as error:
        remedy = "Give a URL that fsspec knows, such as s3://bucket/run"
        if protocol in _EXTRAS:
            remedy = f'In detfit\'s checkout: pip install ".[{_EXTRAS[protocol]}]"'
        raise UserError(f"Cannot open {url}: {first_line(error).rstrip('.')}. {remedy}") from error
    return store, path.rstrip("/")


def _download(store: Any, path: str, copy: Path) -> None:
    with store.open(path, "rb") as file:
        copy.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(copy) as written:
            shutil.copyfileobj(file, written, _BLOCK_BYTES)


@contextmanager
def _reaching(url: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each store's library has its own
        raise OutageError(
            f"Cannot fetch from {url}: {first_line(error)}. Check the URL, the network, and the credentials in the "
            "environment."
        ) from error
