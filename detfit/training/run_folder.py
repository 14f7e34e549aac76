"""The folder that a command writes to, and the lock that keeps a second one out."""

import fcntl
import json
import os
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from detfit.config.schema import Config
from detfit.errors import UserError
from detfit.messages import logger
from detfit.storage import OUTPUT_MARKER, PARTIAL_SUFFIX, atomic_write, make_folder

METRICS, SYSTEM, CONFIG = "metrics.jsonl", "system.jsonl", "config.yaml"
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


def read_rows(path: Path) -> list[dict[str, Any]]:
    """The rows of a JSON-lines file, less any that a kill cut short."""
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            rows.append(json.loads(line))
        except ValueError:
            continue
    return rows


def append_rows(path: Path, rows: list[dict[str, Any]], sync: bool = False) -> None:
    with path.open("ab") as file:
        file.write(_as_lines(rows))
        if sync:
            file.flush()
            os.fsync(file.fileno())


def copy_records(source: Path, folder: Path, step: int, epochs_closed: int) -> None:
    """Make `folder`'s records those of `source` up to a checkpoint. What came after it is about to happen again."""
    rows = [row for row in read_rows(source / METRICS) if row["step"] <= step]
    rows = [row for row in rows if "train/lr" in row or row["epoch"] < epochs_closed]
    for name, kept in ((METRICS, rows), (SYSTEM, read_rows(source / SYSTEM))):
        with atomic_write(folder / name) as file:
            file.write(_as_lines([row for row in kept if source == folder or row["step"] <= step]))


def _as_lines(rows: list[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(row, allow_nan=False) + "\n" for row in rows).encode()
