"""Where the commands other than `train` write. They replace nothing."""

import glob
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

from detfit.runs.folder import claimed, contents_of, new_folder
from detfit.runs.identity import Contents, require_empty_or_own
from detfit.runs.locks import mark_as_output
from detfit.storage import OUTPUT_MARKER, atomic_write, make_folder, writing_to

_STAGING = f"{OUTPUT_MARKER}.staging"
_NEW_OR_EMPTY = "Set output to a new or empty folder."


@contextmanager
def output_folder(run_dir: str | None, command: str, files: Sequence[str]) -> Iterator[Path]:
    """`run_dir` or a new folder, locked. It holds no run, and none of the `files` that the command writes."""
    folder = Path(run_dir) if run_dir else new_folder(command)

    def require_free() -> None:
        require_empty_or_own(folder, contents_of(folder, tuple(files)), None, "Choose another run_dir.")

    with claimed(folder, "run_dir", require_free):
        mark_as_output(folder)
        yield folder


@contextmanager
def empty_folder(folder: Path) -> Iterator[None]:
    """The folder that `output` names, locked."""
    with claimed(folder, "output", partial(require_empty, folder)):
        mark_as_output(folder)
        yield


def require_empty(folder: Path) -> None:
    """The folder that `output` names may hold the lock, and what a kill left of `staged`."""
    if folder.is_file():
        require_new_file(folder, _NEW_OR_EMPTY)
    found = contents_of(folder, ("*",))
    files = [name for name in found.files if not name.startswith(OUTPUT_MARKER)]
    require_empty_or_own(folder, found._replace(files=files), None, _NEW_OR_EMPTY)


def require_new_file(path: Path, remedy: str = "Choose a name under which nothing exists.") -> None:
    found = Contents(files=[path.name] if os.path.lexists(path) else [])
    require_empty_or_own(path.parent, found, None, remedy)


@contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """The file that `output` names. It appears once it is whole, unless another has taken its name by then."""
    make_folder(path.parent, "output")
    with writing_to(path), atomic_write(path) as file:
        yield file
        require_new_file(path)


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A hidden place in a locked folder. What is written there appears in the folder only once all of it is whole."""
    staging = folder / _STAGING
    shutil.rmtree(staging, ignore_errors=True)  # left by a kill
    try:
        with writing_to(folder):
            staging.mkdir()
            yield staging
            names = sorted(entry.name for entry in staging.iterdir())
            found = contents_of(folder, tuple(map(glob.escape, names)))
            require_empty_or_own(folder, found, None, "Move that away, and run the command again.")
            for name in names:
                (staging / name).rename(folder / name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
