"""The lock that keeps a second command out of a folder."""

import os
import socket
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from detfit.errors import UserError
from detfit.messages import logger
from detfit.storage import OUTPUT_MARKER, make_folder, remove_partial_files, write_file

_LOCK, _HOLDER = f"{OUTPUT_MARKER}.lock", f"{OUTPUT_MARKER}.holder"
_LOCK_WAIT_SECONDS = 2  # the processes of a killed job take a moment to go


@contextmanager
def locked(folder: Path, key: str) -> Iterator[None]:
    """Hold the folder that the setting `key` names. The kernel releases the lock when the process dies."""
    make_folder(folder, key)
    with ExitStack() as held:
        try:
            held.enter_context(filelock.FileLock(folder / _LOCK, _LOCK_WAIT_SECONDS))
        except filelock.Timeout:
            holder = lock_holder(folder).partition("\n")[0]
            raise UserError(f"{folder} is in use by another run ({holder}). Stop it, or use another {key}.") from None
        except (OSError, NotImplementedError) as error:
            logger.warning(f"{folder} cannot be locked ({error}). Take care that no second run writes to it.")
        holder = f"pid {os.getpid()} on {socket.gethostname()}\n{uuid.uuid4().hex}\n"
        write_file(folder / _HOLDER, holder.encode())
        try:
            yield
        finally:
            with suppress(OSError):
                if lock_holder(folder) == holder:  # else the folder has been replaced by another of its name
                    (folder / _HOLDER).unlink()


def mark_as_output(folder: Path) -> None:
    """For a locked folder. The marker keeps its pictures out of datasets."""
    if not (folder / OUTPUT_MARKER).exists():
        (folder / OUTPUT_MARKER).touch()
    for place in (folder, folder / "checkpoints"):
        remove_partial_files(place)


def lock_holder(folder: Path) -> str:
    """Unique to each holder, so it also shows whether two nodes see the same folder."""
    with suppress(OSError):
        return (folder / _HOLDER).read_text()
    return ""
