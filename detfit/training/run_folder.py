"""The folder that a command writes to, and the lock that keeps a second one out."""

import fcntl
import os
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import yaml

from detfit.config.schema import Config
from detfit.errors import UserError
from detfit.messages import logger
from detfit.storage import OUTPUT_MARKER, PARTIAL_SUFFIX, atomic_write, make_folder

CONFIG = "config.yaml"
FINDINGS = ".findings.json"  # of the best validation, for the report
_LOCK_PATIENCE_SECONDS = 2  # the processes of a killed job take a moment to go


def new_folder(name: str) -> Path:
    """A fresh folder under runs/, also when two commands start in the same second."""
    parent, stamp = Path("runs").absolute(), time.strftime("%Y-%m-%d_%H-%M-%S")
    make_folder(parent, "run_dir")
    for number in count(1):
        folder = parent / (f"{stamp}_{name}" + f"_{number}" * (number > 1))
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder
    raise AssertionError


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder. The kernel releases the lock when the process dies, so it cannot go stale."""
    make_folder(folder, "run_dir")
    with (folder / OUTPUT_MARKER).open("a+") as file:
        deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    holder = lock_holder(folder).partition("\n")[0]
                    raise UserError(
                        f"{folder} is in use by another run ({holder}). Stop that, or choose another run_dir."
                    ) from None
                time.sleep(0.1)
            except OSError as error:
                logger.warning(
                    f"{folder} cannot be locked ({error.strerror}). Take care that no second run writes to it."
                )
                break
        file.truncate(0)
        file.write(f"pid {os.getpid()} on {socket.gethostname()}\n{uuid.uuid4().hex}\n")
        file.flush()
        os.fsync(file.fileno())
        for place in (folder, folder / "checkpoints"):
            for left_by_a_kill in place.glob(f".*{PARTIAL_SUFFIX}"):
                left_by_a_kill.unlink()
        yield


def lock_holder(folder: Path) -> str:
    """Unique to each holder, so it also shows whether two nodes see the same folder."""
    try:
        return (folder / OUTPUT_MARKER).read_text()
    except OSError:
        return ""


def write_config(folder: Path, config: Config) -> None:
    with atomic_write(folder / CONFIG) as file:
        file.write(yaml.safe_dump(config.plain(), sort_keys=False, allow_unicode=True).encode())
