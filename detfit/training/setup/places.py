"""Taking the places that a run writes to: its mirror and its folder."""

from contextlib import ExitStack
from pathlib import Path

from detfit.config.environment import note_as_own
from detfit.config.schema import Config
from detfit.errors import OutageError
from detfit.messages import logger
from detfit.runs.folder import new_folder
from detfit.runs.lease import Lease
from detfit.runs.locks import locked
from detfit.runs.mirror import Mirror
from detfit.runs.restore import restore_folder
from detfit.runs.resume import StartingPoint
from detfit.runs.state import Position
from detfit.runs.store import Store
from detfit.storage import writing_to


def occupy(start: StartingPoint, config: Config, lease: Lease, held: ExitStack) -> tuple[Config, Path | None]:
    """Returns the config with its `run_dir`, and the checkpoint's path in the folder.

    The mirror comes first, so that its refusal leaves the folder as it was.
    """
    if config.save.mirror:
        _claim_mirror(config.save.mirror, start, lease, held)
    folder = start.folder
    if folder is None:
        held.enter_context(locked(folder := new_folder("train"), "run_dir"))
    config = config.model_copy(update={"run_dir": str(folder)})
    note_as_own(config)
    with writing_to(folder):
        return config, restore_folder(start, folder, config)


def _claim_mirror(url: str, start: StartingPoint, lease: Lease, held: ExitStack) -> None:
    """A run that has a checkpoint goes on through an outage, and its first upload claims the mirror."""
    held.callback(lease.release, Store(url))
    try:
        Mirror(url).claim(start.run, start.checkpoint.position if start.checkpoint else Position(0, 0, 0), lease)
    except OutageError as error:
        if start.checkpoint is None:
            raise
        logger.warning(f"{error} The run goes on, and the mirror is tried again.")
