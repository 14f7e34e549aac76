"""The output folder of a command other than `train`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from detfit.config.schema import Config
from detfit.errors import UserError
from detfit.training.records import METRICS
from detfit.training.run_folder import locked, new_folder


@contextmanager
def output_folder(config: Config, command: str, files: Sequence[str]) -> Iterator[Path]:
    """`run_dir`, or a new folder under runs/, locked. Earlier results are never overwritten."""
    folder = Path(config.run_dir) if config.run_dir else new_folder(command)
    if taken := [name for name in (*files, METRICS) if (folder / name).exists()]:
        raise UserError(f"{folder} already holds results ({taken[0]}). Choose another run_dir.")
    with locked(folder):
        yield folder
