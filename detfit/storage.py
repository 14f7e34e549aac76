"""Writing files so that a kill or a full disk never costs the version before."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from platformdirs import user_cache_dir

from detfit.errors import OutageError, UserError, first_line

_LONGEST_NAME_BYTES = 255
PARTIAL_SUFFIX = ".partial"
OUTPUT_MARKER = ".detfit"  # in every output folder


@contextmanager
def atomic_write(path: Path, sync: bool = True) -> Iterator[BinaryIO]:
    """Write beside `path`, sync, then rename. The system's temp folder would not do: a move from it may be a copy.

    Without `sync` the file is safe from a kill, but a power cut may damage it.
    """
    partial = _partial(path)
    try:
        with partial.open("wb") as file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        _publish(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def atomic_link(source: Path, path: Path) -> None:
    """Give `source` a second name, or copy it on a file system without hard links."""
    partial = _partial(path)
    try:
        partial.hardlink_to(source)
        _publish(partial, path)
    except OSError:
        atomic_copy(source, path)
    finally:
        partial.unlink(missing_ok=True)


def atomic_copy(source: Path, path: Path) -> None:
    with source.open("rb") as original, atomic_write(path) as copy:
        shutil.copyfileobj(original, copy)


def remove_partial_files(folder: Path) -> None:
    """What a kill has left of `atomic_write`, in a folder that nobody is writing to."""
    for path in folder.glob(f"{OUTPUT_MARKER}.*{PARTIAL_SUFFIX}"):
        path.unlink()


def with_ending(path: Path, ending: str) -> Path:
    """`ending` appended to the name. Where that is too long for a file system, a hash stands for the name's end."""
    name, room = os.fsencode(path.name), _LONGEST_NAME_BYTES - len(os.fsencode(ending))
    if len(name) <= room:
        return path.with_name(path.name + ending)
    digest = hashlib.sha256(name).hexdigest()[:8]
    return path.with_name(f"{name[: room - len(digest) - 1].decode(errors='ignore')}~{digest}{ending}")


def write_file(path: Path, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)


def write_json(path: Path, value: object, indent: int | None = 2) -> None:
    write_file(path, json.dumps(value, indent=indent, allow_nan=False).encode() + b"\n")


def make_folder(path: Path, key: str) -> None:
    """Create the output folder that the setting `key` names."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot create {path}: {error.strerror}. Set {key} to a place you can write to.") from error
    if not os.access(path, os.W_OK):
        raise UserError(f"Cannot write to {path}. Set {key} to a place you can write to.")


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise cannot_write(path, error) from error


def cannot_write(path: Path, cause: BaseException) -> OutageError:
    advice = "What was saved before is intact. Make room or mend the disk, then resume or run the command again."
    return OutageError(f"Cannot write {path}: {getattr(cause, 'strerror', None) or first_line(cause)}. {advice}")


def cache_folder() -> Path:
    return Path(os.environ.get("DETFIT_CACHE") or user_cache_dir("detfit"))


def _partial(path: Path) -> Path:
    """Not made from the file's own name, which may be as long as a name can be."""
    return path.with_name(f"{OUTPUT_MARKER}.{uuid.uuid4().hex}{PARTIAL_SUFFIX}")


def _publish(partial: Path, path: Path) -> None:
    partial.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def stamp_of(path: Path) -> tuple[int, ...]:
    """Changes when a file is written or replaced. A copy can keep the size and the mtime, but not the other two."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
