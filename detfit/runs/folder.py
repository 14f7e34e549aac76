"""A run folder: its files, whose it is, and taking it for a run."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import yaml

from detfit.config.schema import Config
from detfit.errors import UserError
from detfit.messages import command_line
from detfit.runs.identity import IDENTITY, Contents, Identity, require_empty_or_own
from detfit.runs.lease import LEASE_PREFIX
from detfit.runs.locks import locked
from detfit.runs.records import METRICS, SYSTEM
from detfit.storage import OUTPUT_MARKER, make_folder, write_file

CONFIG, REPORT = "config.yaml", "report.html"
FINDINGS = ".findings.json"  # of the best validation, for the report
LOGGER_IDS = ("mlflow.id", "wandb.id")
RECORDS = (CONFIG, METRICS, SYSTEM, FINDINGS, REPORT, *LOGGER_IDS)
POSITION = "position.json"  # in a mirror only

_RUN_FILES = (IDENTITY, *RECORDS, "metrics.csv", "checkpoints/*.ckpt", "tensorboard/*", "fit-profile*")


def new_folder(name: str) -> Path:
    """A fresh folder under runs/, also when two commands start in the same second."""
    parent, stamp = Path("runs").absolute(), time.strftime("%Y-%m-%d_%H-%M-%S")
    make_folder(parent, "run_dir")
    for number in count(1):
        folder = parent / (f"{stamp}_{name}" if number == 1 else f"{stamp}_{name}_{number}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def run_in(folder: Path) -> Identity | None:
    """By its identity file. A folder of format 1 has none, nor has one to which only checkpoints were copied."""
    if (folder / IDENTITY).is_file():
        return Identity.from_json((folder / IDENTITY).read_bytes())
    if not (folder / SYSTEM).exists() and any((folder / name).exists() for name in RECORDS):
        return None  # the user's own files, whatever lies beside them
    if (folder / "checkpoints").is_dir():
        from detfit.runs.checkpoints import CheckpointFolder, read_checkpoint  # only now, since it imports torch

        for path in CheckpointFolder(folder).files():
            with suppress(UserError):
                return read_checkpoint(path).run
    if (folder / OUTPUT_MARKER).exists() and (folder / SYSTEM).exists():
        return Identity.derived_from(str(folder))
    return None


def is_mirror(folder: Path) -> bool:
    if (folder / OUTPUT_MARKER).exists():
        return False
    return any(folder.glob(f"{LEASE_PREFIX}*")) or ((folder / POSITION).exists() and (folder / CONFIG).exists())


def contents_of(folder: Path, patterns: tuple[str, ...]) -> Contents:
    """`patterns` match the files that a command writes. Other files, such as a scheduler's log, may stay."""
    if run := run_in(folder):
        return Contents(run)
    return Contents(files=[str(path.relative_to(folder)) for pattern in patterns for path in folder.glob(pattern)])


def require_own_folder(folder: Path, run: Identity, remedy: str = "Choose another run_dir.") -> None:
    require_empty_or_own(folder, contents_of(folder, _RUN_FILES), run, remedy)


@contextmanager
def claimed(folder: Path, key: str, require_free: Callable[[], None]) -> Iterator[None]:
    """Lock a folder. It is asked before, so that a refusal leaves no trace, and after, when the answer stays true."""
    require_free()
    with locked(folder, key):
        require_free()
        yield


def write_identity(folder: Path, run: Identity) -> None:
    write_file(folder / IDENTITY, run.to_json())


def write_config(folder: Path, config: Config) -> None:
    write_file(folder / CONFIG, yaml.safe_dump(config.plain(), sort_keys=False, allow_unicode=True).encode())


def how_to_resume(run_dir: Path, step: int) -> str:
    return f"Saved at step {step}. Go on with:\n  {command_line('train', f'resume={run_dir}')}"
