"""Finding the checkpoint to resume from, and bringing the run folder in line with it."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from detfit.errors import OutageError, UserError
from detfit.messages import logger
from detfit.runs.checkpoints import BEST, Checkpoint, CheckpointFolder, read_checkpoint
from detfit.runs.folder import CONFIG, FINDINGS, locked
from detfit.runs.mirror import Mirror, is_url, local_copy
from detfit.runs.records import METRICS, copy_records
from detfit.runs.state import Position
from detfit.storage import OUTPUT_MARKER, atomic_copy


@dataclass(frozen=True)
class StartingPoint:
    """Where a run starts. `folder` is locked; it is None when the run is to get a new folder under runs/."""

    folder: Path | None
    checkpoint: Checkpoint | None = None

    @property
    def source_folder(self) -> Path | None:
        return _run_dir_of(self.checkpoint.path) if self.checkpoint else None


def find_start(resume: str | None, run_dir: Path | None, mirror: str | None, held: ExitStack) -> StartingPoint:
    """`resume=auto` takes the newer of the folder's and the mirror's run."""
    if resume and is_url(resume):
        return _find_local_start(str(_fetched(resume, held)), run_dir, held, may_stay=False)
    start = _find_local_start(resume, run_dir, held)
    if resume == "auto" and mirror and start.folder and _mirror_ahead(Mirror(mirror), start.checkpoint):
        Mirror(mirror).download(start.folder)
        return StartingPoint(start.folder, CheckpointFolder(start.folder).newest_intact())
    return start


def require_mirror_behind(url: str, checkpoint: Checkpoint | None) -> None:
    if position := _mirror_ahead(Mirror(url), checkpoint):
        raise UserError(
            f"save.mirror={url} holds a run at step {position.step}, which this one would overwrite. Go on with that "
            f"run by resume={url}, or choose another save.mirror."
        )


def _mirror_ahead(mirror: Mirror, checkpoint: Checkpoint | None) -> Position | None:
    """With a checkpoint at hand, a run can do without an answer. Without one it might start over, and lose it all."""
    with suppress(*[OutageError] * (checkpoint is not None)):
        position = mirror.position()
        return position if position and (checkpoint is None or position > checkpoint.position) else None
    return None


def _fetched(url: str, held: ExitStack) -> Path:
    if url.endswith(".ckpt"):
        return local_copy(url)
    if (mirror := Mirror(url)).position() is None:
        raise UserError(f"resume={url} holds no run. Check the URL, or use resume=auto run_dir=DIR save.mirror=URL.")
    mirror.download(folder := Path(held.enter_context(TemporaryDirectory())))
    return folder


def _find_local_start(
    resume: str | None, run_dir: Path | None, held: ExitStack, may_stay: bool = True
) -> StartingPoint:
    """A folder that exists is locked before it is read, so that what is found there stays true."""
    if resume == "auto":
        if run_dir is None:
            raise UserError("resume=auto looks for checkpoints in run_dir, which is not set. Add run_dir=DIR.")
        if not CheckpointFolder(run_dir).files():
            return StartingPoint(_claim_unused(run_dir, held, restart=True))
        given = run_dir
    elif resume is None:
        return StartingPoint(run_dir and _claim_unused(run_dir, held))
    else:
        given = Path(resume)

    if not given.exists():
        raise UserError(
            f"resume={given} does not exist. Give a run folder or a checkpoint, or use resume=auto run_dir=DIR."
        )
    source = (given.parent if given.name == "checkpoints" else given) if given.is_dir() else _run_dir_of(given)
    in_place = may_stay and source is not None and (run_dir is None or run_dir.resolve() == source.resolve())
    if given.is_dir() and not (source and CheckpointFolder(source).files()):
        raise UserError(
            f"{given} holds no checkpoint. Give a run folder that has some, or use resume=auto run_dir=DIR."
        )
    if source is not None and in_place:
        held.enter_context(locked(source))
    named = None if given.is_dir() else read_checkpoint(given)
    if named and not named.resumable:
        raise UserError(f"{given} holds weights only, so it cannot be resumed. Start a run from it with init_from.")
    newest = CheckpointFolder(source).newest_intact() if source and (in_place or not named) else None
    if named and newest and named.position < newest.position:
        raise UserError(
            f"{given} is at step {named.step}, behind that run's newest checkpoint at step {newest.step}. Going on in "
            "the same folder would overwrite the later work. Add run_dir=NEW_DIR, or resume the folder itself."
        )
    return StartingPoint(source if in_place else run_dir and _claim_unused(run_dir, held), named or newest)


def restore_folder(start: StartingPoint, folder: Path, keep: int) -> None:
    """Bring the folder's records and checkpoint names in line with the checkpoint."""
    checkpoint, source = start.checkpoint, start.source_folder
    if checkpoint is None:
        copy_records(folder, folder, step=0, epochs_closed=0)
        return
    copy_records(source or folder, folder, *checkpoint.position)
    checkpoints, best_step = CheckpointFolder(folder), checkpoint.state.best_step
    checkpoints.path.mkdir(exist_ok=True)
    saved = checkpoint.path
    if source != folder:
        atomic_copy(checkpoint.path, saved := checkpoints.for_step(checkpoint.step))
        best = source / "checkpoints" / BEST if source else None
        if best and best.exists() and _step_of(best) == best_step:
            atomic_copy(best, checkpoints.path / BEST)
            if (findings := best.parents[1] / FINDINGS).exists():
                atomic_copy(findings, folder / FINDINGS)
        elif best_step not in (None, checkpoint.step):
            logger.warning(
                f"The best weights so far (step {best_step}) are gone; best.ckpt appears once they are beaten."
            )
    # A kill can fall between writing a checkpoint and giving it its other names.
    checkpoints.publish(saved, is_best=best_step == checkpoint.step, keep=keep)


def _step_of(path: Path) -> int | None:
    with suppress(UserError):
        return read_checkpoint(path).step
    return None


def _run_dir_of(checkpoint: Path) -> Path | None:
    return checkpoint.parent.parent if checkpoint.parent.name == "checkpoints" else None


def _claim_unused(folder: Path, held: ExitStack, restart: bool = False) -> Path:
    """A start that failed before its first step leaves nothing worth keeping. `restart` also gives up logged steps."""
    ours = (folder / OUTPUT_MARKER).exists()
    if ours:
        held.enter_context(locked(folder))
    logged = (folder / METRICS).exists() and (folder / METRICS).stat().st_size > 0
    has_records = (logged and not restart) if ours else (logged or (folder / CONFIG).exists())
    if has_records or CheckpointFolder(folder).files():
        raise UserError(f"{folder} already holds a run. Add resume=auto to go on with it, or choose another run_dir.")
    if not ours:
        held.enter_context(locked(folder))
    return folder
