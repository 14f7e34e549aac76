"""Files at an fsspec URL. Every wait for the store has a time limit, and ends at a stop signal."""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NoReturn, TypeVar
from urllib.parse import urlsplit

import fsspec

from detfit.distributed import signals
from detfit.distributed.threads import in_thread
from detfit.errors import DetfitError, OutageError, StoppedError, UserError, first_line
from detfit.storage import PARTIAL_SUFFIX, atomic_write

T = TypeVar("T")

ANSWER_SECONDS = 20.0
_BLOCK_SECONDS = 120.0
_BLOCK_BYTES = 2**23
_EXTRAS = {"s3": "s3", "gs": "gcs", "gcs": "gcs"}


def is_url(location: str) -> bool:
    return "://" in location


def file_name(location: str) -> str:
    """Of a path or a URL. A signed URL ends in its signature."""
    return Path(urlsplit(location).path if is_url(location) else location).name


def stoppable() -> AbstractContextManager[None]:
    """For a wait during which there is nothing to save. In a rank, a stop signal would otherwise only set a flag."""

    def stop(number: int) -> NoReturn:
        raise StoppedError("Stopped by a signal.", number)

    return signals.handled_by(stop)


class Store:
    """A folder or a file at a URL. Names are relative to it, and a store that fails raises `OutageError`.

    Stores differ in their timeouts, and a mounted disk has none. So each request is made on a thread that can be left
    behind. The next request waits for it, which keeps writes in order.
    """

    def __init__(self, url: str, on_block: Callable[[], None] = lambda: None) -> None:
        self.url, self._on_block = url, on_block
        self._request: Future[Any] | None = None
        self._heard = 0.0

    def names(self) -> list[str]:
        """Of the files and folders directly in it. A file has its own name."""
        entries = self._ask_if_there(lambda: self._files.ls(self._path(), detail=True)) or []
        # An object store may list an empty object that stands for the folder.
        return sorted(Path(e["name"]).name for e in entries if e["name"].rstrip("/") != self._path() or e["size"])

    def version(self, name: str = "") -> str | None:
        """Changes with a file's content. None if there is no such file."""
        found = self._ask_if_there(lambda: self._files.info(self._path(name)))
        if found is None or found["type"] != "file":
            return None
        return self._ask_if_there(lambda: str(self._files.ukey(self._path(name))))

    def read(self, name: str) -> bytes | None:
        return self._ask_if_there(lambda: self._files.cat_file(self._path(name)))

    def write(self, name: str, content: bytes) -> None:
        """A reader may see a part of it."""
        self._ask(lambda: self._files.pipe_file(self._path(name), content))

    def remove(self, name: str, seconds: float | None = None) -> None:
        self._ask_if_there(lambda: self._files.rm_file(self._path(name)), seconds)

    def upload(self, file: BinaryIO, name: str) -> None:
        """The file gets its name only once it is whole."""

        def send() -> None:
            path = self._path(name)
            with self._files.open(path + PARTIAL_SUFFIX, "wb", block_size=_BLOCK_BYTES) as copy:
                self._copy(file, copy)
            self._files.mv(path + PARTIAL_SUFFIX, path)

        self._ask(send, _BLOCK_SECONDS)

    def download(self, name: str, path: Path) -> None:
        def fetch() -> None:
            with self._files.open(self._path(name), "rb", block_size=_BLOCK_BYTES) as file:
                path.parent.mkdir(parents=True, exist_ok=True)
                with atomic_write(path) as copy:
                    self._copy(file, copy)

        self._ask(fetch, _BLOCK_SECONDS)

    @cached_property
    def _opened(self) -> tuple[Any, str]:
        protocol = self.url.partition("://")[0]
        options = {"auto_mkdir": True} if protocol in ("file", "local") else {}
        try:
            return fsspec.url_to_fs(self.url, skip_instance_cache=True, use_listings_cache=False, **options)
        except (ImportError, ValueError) as error:
            remedy = "Give a URL that fsspec knows, such as s3://bucket/run"
            if protocol in _EXTRAS:
                remedy = f'In detfit\'s checkout: pip install ".[{_EXTRAS[protocol]}]"'
            raise UserError(f"Cannot open {self.url}: {first_line(error).rstrip('.')}. {remedy}") from error

    @property
    def _files(self) -> Any:
        return self._opened[0]

    def _path(self, name: str = "") -> str:
        root = self._opened[1].rstrip("/")
        return f"{root}/{name}" if name else root

    def _copy(self, source: BinaryIO, target: BinaryIO) -> None:
        while block := source.read(_BLOCK_BYTES):
            target.write(block)
            self._heard = time.monotonic()
            self._on_block()

    def _ask_if_there(self, request: Callable[[], T], seconds: float | None = None) -> T | None:
        try:
            return self._ask(request, seconds)
        except OutageError as error:
            if isinstance(error.__cause__, FileNotFoundError):
                return None
            raise

    def _ask(self, request: Callable[[], T], seconds: float | None = None) -> T:
        self._wait(ANSWER_SECONDS)
        self._request = answer = in_thread(request)
        self._wait(seconds or ANSWER_SECONDS)
        if (error := answer.exception()) and not isinstance(error, DetfitError):  # each library has its own
            raise self._outage(first_line(error)) from error
        return answer.result()

    def _wait(self, seconds: float) -> None:
        self._heard = time.monotonic()
        with stoppable():
            while self._request is not None and not self._request.done():
                if time.monotonic() - self._heard > seconds:
                    raise self._outage(f"no answer in {seconds:g} s")
                wait([self._request], timeout=0.1)

    def _outage(self, cause: str) -> OutageError:
        return OutageError(
            f"Cannot reach {self.url}: {cause.rstrip('.')}. Check the URL, the network, and the credentials in the "
            "environment."
        )
