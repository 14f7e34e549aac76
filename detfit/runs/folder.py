"""The folder that a command writes to, and the lock that keeps a second one out."""

import os
import shutil
import socket
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

import filelock
import yaml

from detfit.config.schema import Config
from detfit.distributed import collectives
from detfit.distributed.activity import Activity
from detfit.errors import DetfitError, UserError
from detfit.messages import command_line, listing, logger
from detfit.runs.records import METRICS
from detfit.storage import OUTPUT_MARKER, PARTIAL_SUFFIX, atomic_write, make_folder

CONFIG = "config.yaml"
FINDINGS = ".findings.json"  # of the best validation, for the report
_STAGING = f"{OUTPUT_MARKER}.staging"
_LOCK_WAIT_SECONDS = 2  # the processes of a killed job take a moment to go
_FILE_SYSTEM_LAG_SECONDS = 5


def new_folder(name: str) -> Path:
    """A fresh folder under runs/, also when two commands start in the same second."""
    parent, stamp = Path("runs").absolute(), time.strftime("%Y-%m-%d_%H-%M-%S")
    make_folder(parent, "run_dir")
    for number in count(1):
        folder = parent / (f"{stamp}_{name}" + f"_{number}" * (number > 1))
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


@contextmanager
def output_folder(run_dir: str | None, command: str, files: Sequence[str]) -> Iterator[Path]:
    """For a command other than `train`: `run_dir` or a new folder, locked. Earlier results are never overwritten."""
    folder = Path(run_dir) if run_dir else new_folder(command)
    if taken := [name for name in (*files, METRICS) if (folder / name).exists()]:
        raise UserError(f"{folder} already holds results ({taken[0]}). Choose another run_dir.")
    with locked(folder):
        yield folder


def require_empty(folder: Path, key: str) -> None:
    """The folder that the setting `key` names may hold the lock, and what a kill left of `staged`."""
    if folder.is_file() or any(not entry.name.startswith(OUTPUT_MARKER) for entry in folder.glob("*")):
        raise UserError(f"{folder} exists, and nothing in it is overwritten. Set {key} to a new or empty folder.")


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A hidden place in a locked folder. What is written there appears in the folder only once all of it is whole."""
    staging = folder / _STAGING
    shutil.rmtree(staging, ignore_errors=True)  # left by a kill
    staging.mkdir()
    try:
        yield staging
        names = sorted(entry.name for entry in staging.iterdir())
        if taken := [name for name in names if (folder / name).exists()]:
            raise UserError(f"{folder} already has {listing(taken)}. Move that away, and run the command again.")
        for name in names:
            (staging / name).rename(folder / name)
    except OSError as error:
        raise DetfitError(f"Cannot write to {folder}: {error}. Mend that, and run the command again.") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def locked(folder: Path, key: str = "run_dir") -> Iterator[None]:
    """Hold the folder. The kernel releases the lock when the process dies, so it cannot go stale."""
    make_folder(folder, key)
    with ExitStack() as held:
        try:
            held.enter_context(filelock.FileLock(folder / f"{OUTPUT_MARKER}.lock", _LOCK_WAIT_SECONDS))
        except filelock.Timeout:
            holder = lock_holder(folder).partition("\n")[0]
            raise UserError(f"{folder} is in use by another run ({holder}). Stop it, or use another {key}.") from None
        except (OSError, NotImplementedError) as error:
            logger.warning(f"{folder} cannot be locked ({error}). Take care that no second run writes to it.")
        with atomic_write(folder / OUTPUT_MARKER) as file:
            file.write(f"pid {os.getpid()} on {socket.gethostname()}\n{uuid.uuid4().hex}\n".encode())
        for place in (folder, folder / "checkpoints"):
            for left_by_a_kill in place.glob(f".*{PARTIAL_SUFFIX}"):
                left_by_a_kill.unlink()
        yield


def lock_holder(folder: Path) -> str:
    """Unique to each holder, so it also shows whether two nodes see the same folder."""
    with suppress(OSError):
        return (folder / OUTPUT_MARKER).read_text()
    return ""


def require_shared(folder: Path, activity: Activity) -> None:
    """All ranks call this, once rank 0 has locked the folder."""
    holder = collectives.broadcast(lock_holder(folder))
    deadline = time.monotonic() + _FILE_SYSTEM_LAG_SECONDS
    while lock_holder(folder) != holder and time.monotonic() < deadline:
        activity.enter("set-up: looking for run_dir")
        time.sleep(0.2)
    sees = collectives.all_gather(lock_holder(folder) == holder)
    if not all(sees):
        raise UserError(
            f"Rank {listing(rank for rank, seen in enumerate(sees) if not seen)} cannot see what rank 0 wrote to "
            f"{folder}. Put run_dir on a file system that all nodes share."
        )


def write_config(folder: Path, config: Config) -> None:
    with atomic_write(folder / CONFIG) as file:
        file.write(yaml.safe_dump(config.plain(), sort_keys=False, allow_unicode=True).encode())


def how_to_resume(run_dir: Path, step: int) -> str:
    return f"Saved at step {step}. Go on with:\n  {command_line('train', f'resume={run_dir}')}"
