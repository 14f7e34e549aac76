"""Where a `train` command starts: which run it is, in which folder, and from which checkpoint."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from detfit.errors import OutageError, UserError
from detfit.runs.checkpoints import LAST, Checkpoint, CheckpointFolder, read_checkpoint
from detfit.runs.folder import REPORT, claimed, is_mirror, require_own_folder, run_in, write_identity
from detfit.runs.identity import Identity
from detfit.runs.mirror import Mirror, local_copy
from detfit.runs.records import METRICS, last_saved_step, metrics_from
from detfit.runs.store import file_name, is_url


@dataclass(frozen=True)
class StartingPoint:
    """`folder` is locked; it is None when the run is to get a new folder under runs/."""

    run: Identity
    folder: Path | None = None
    checkpoint: Checkpoint | None = None
    mirror: str | None = None  # the one that `resume` names, if the run is to go on writing to it

    @property
    def source_folder(self) -> Path | None:
        return _run_dir_of(self.checkpoint.path) if self.checkpoint else None

    @property
    def is_branch(self) -> bool:
        return self.checkpoint is not None and self.checkpoint.run.id != self.run.id


def find_start(
    resume: str | None, run_dir: Path | None, mirror: str | None, held: ExitStack, handed_over: Path | None = None
) -> StartingPoint:
    """Nothing of a run is changed here. `handed_over` is a copy of another node's `run_dir`."""
    if resume is None:
        return _new_run(run_dir, held)
    if resume == "auto":
        if run_dir is None:
            raise UserError("resume=auto looks for checkpoints in run_dir, which is not set. Add run_dir=DIR.")
        return _newest_or_new(run_dir, mirror, handed_over, held)
    if not is_url(resume):
        if is_mirror(Path(resume)):
            return _from_mirror(f"file://{resume}", run_dir, mirror, held)
        return _from_path(Path(resume), run_dir, held)
    if file_name(resume).endswith(".ckpt"):
        return _branch(_resumable(local_copy(resume)), run_dir, held)
    return _from_mirror(resume, run_dir, mirror, held)


def _new_run(folder: Path | None, held: ExitStack, parent: str | None = None) -> StartingPoint:
    """A start that failed before its first step leaves nothing worth keeping, and is taken up again."""
    if folder is None:
        return StartingPoint(Identity.new(parent))
    earlier, remedy = run_in(folder), "Go on with that one by resume=auto, or choose another run_dir."
    if earlier and earlier.parent == parent and not _has_begun(folder):
        _hold(folder, earlier, held)
        if not _has_begun(folder):  # also now that no other job can write
            return StartingPoint(earlier, folder)
    run = Identity.new(parent)
    _hold(folder, run, held, remedy if earlier else "Choose another run_dir.")
    return StartingPoint(run, folder)


def _branch(checkpoint: Checkpoint, folder: Path | None, held: ExitStack) -> StartingPoint:
    return StartingPoint(_new_run(folder, held, parent=checkpoint.run.id).run, folder, checkpoint)


def _newest_or_new(folder: Path, url: str | None, handed_over: Path | None, held: ExitStack) -> StartingPoint:
    """Of the folder, another node and the mirror, the one that is furthest. All must hold the same run."""
    own_run = run_in(folder)
    other_node = CheckpointFolder(handed_over).newest_intact() if handed_over else None
    run = own_run
    if other_node and not _has_saved(folder):
        run = other_node.run
    elif other_node and own_run:
        require_own_folder(folder, other_node.run, "Another node has that one in its run_dir. Choose another run_dir.")
    mirror = Mirror(url) if url else None
    run = run or (mirror and mirror.run()) or Identity.new()

    _hold(folder, own_run or run, held)
    found = [checkpoint for checkpoint in (CheckpointFolder(folder).newest_intact(), other_node) if checkpoint]
    newest = max(found, key=lambda checkpoint: checkpoint.position, default=None)
    if mirror is not None:
        newest = _with_mirror(mirror, run, newest, held)
    _require_same_run(newest, run)
    _require_nothing_missing(folder, newest)
    if own_run not in (None, run):  # it died before its first checkpoint, and another node has started again
        write_identity(folder, run)
    return StartingPoint(run, folder, newest)


def _with_mirror(mirror: Mirror, run: Identity, newest: Checkpoint | None, held: ExitStack) -> Checkpoint | None:
    """With a checkpoint at hand, a run can do without an answer. Without one it might start over, and lose it all."""
    try:
        mirror.require_own(run)
        position = mirror.position()
    except OutageError:
        if newest is None:
            raise
        return newest
    if position is not None and (newest is None or position > newest.position):
        return _fetch(mirror, held)
    return newest


def _from_mirror(url: str, run_dir: Path | None, given_mirror: str | None, held: ExitStack) -> StartingPoint:
    """As for a folder, a `run_dir` makes it a branch. Not so if the command names this run's mirror too."""
    mirror = Mirror(url)
    if mirror.position() is None:
        raise UserError(f"resume={url} holds no run. Check the URL, or use resume=auto run_dir=DIR save.mirror=URL.")
    if run_dir is not None and given_mirror and (run := mirror.run()) and Mirror(given_mirror).run() == run:
        return _newest_or_new(run_dir, given_mirror, None, held)
    checkpoint = _fetch(mirror, held)
    if run_dir is not None:
        return _branch(checkpoint, run_dir, held)
    return StartingPoint(checkpoint.run, None, checkpoint, url)


def _fetch(mirror: Mirror, held: ExitStack) -> Checkpoint:
    """Into a temporary folder, since the command may yet be refused."""
    mirror.download(folder := Path(held.enter_context(TemporaryDirectory())))
    if (checkpoint := CheckpointFolder(folder).newest_intact()) is None:
        raise UserError(f"The mirror {mirror.url} has lost its checkpoints. Restore them, or choose another mirror.")
    return checkpoint


def _from_path(given: Path, run_dir: Path | None, held: ExitStack) -> StartingPoint:
    if not given.exists():
        raise UserError(
            f"resume={given} does not exist. Give a run folder or a checkpoint, or use resume=auto run_dir=DIR."
        )
    named = None if given.is_dir() else _resumable(given)
    if given.is_dir() and given.name == "checkpoints":
        given = given.parent
    source = _run_dir_of(given) if named else given
    stays = source is not None and (run_dir is None or run_dir.resolve() == source.resolve())
    if source and stays and not is_mirror(source) and (run := run_in(source)):
        return _in_place(source, run, named, held)
    return _branch(named or _newest_in(given), run_dir, held)


def _in_place(folder: Path, run: Identity, named: Checkpoint | None, held: ExitStack) -> StartingPoint:
    """The folder is locked before its checkpoints are read, so that what is found there stays true."""
    _hold(folder, run, held)
    newest = (CheckpointFolder(folder).newest_intact() or named) if named else _newest_in(folder)
    if named and named.position < newest.position:
        raise UserError(
            f"{named.path} is at step {named.step}, behind that run's newest checkpoint at step {newest.step}. Going "
            "on in the same folder would overwrite the later work. Add run_dir=NEW_DIR, or resume the folder itself."
        )
    _require_same_run(named or newest, run)
    _require_nothing_missing(folder, named or newest)
    return StartingPoint(run, folder, named or newest)


def _newest_in(folder: Path) -> Checkpoint:
    if (newest := CheckpointFolder(folder).newest_intact()) is None:
        raise UserError(
            f"{folder} holds no checkpoint. Give a run folder that has some, or use resume=auto run_dir=DIR."
        )
    return newest


def _hold(folder: Path, run: Identity, held: ExitStack, remedy: str = "Choose another run_dir.") -> None:
    if is_mirror(folder):
        raise UserError(f"{folder} is a run's mirror. Go on with that run by resume={folder}, or use another run_dir.")
    held.enter_context(claimed(folder, "run_dir", partial(require_own_folder, folder, run, remedy)))


def _resumable(path: Path) -> Checkpoint:
    if not (checkpoint := read_checkpoint(path)).resumable:
        raise UserError(f"{path} holds weights only, so it cannot be resumed. Start a run from it with init_from.")
    return checkpoint


def _has_begun(folder: Path) -> bool:
    if CheckpointFolder(folder).has_only_the_start():
        return bool(metrics_from(folder, step=1))
    return ((folder / METRICS).exists() and (folder / METRICS).stat().st_size > 0) or _has_saved(folder)


def _has_saved(folder: Path) -> bool:
    return bool(CheckpointFolder(folder).files() or last_saved_step(folder) or (folder / REPORT).exists())


def _require_same_run(checkpoint: Checkpoint | None, run: Identity) -> None:
    if checkpoint is not None and checkpoint.run.id != run.id:
        raise UserError(
            f"{checkpoint.path} is of run {checkpoint.run.id}, and would overwrite run {run.id}. Move it away, or go "
            f"on from it with resume={checkpoint.path} run_dir=NEW_DIR."
        )


def _require_nothing_missing(folder: Path, checkpoint: Checkpoint | None) -> None:
    """A resume drops the records past its checkpoint. That is right only for steps that no checkpoint ever had."""
    if checkpoint is None:
        is_missing = _has_saved(folder)
    else:
        is_missing = not (CheckpointFolder(folder).path / LAST).exists() and checkpoint.step < last_saved_step(folder)
    if is_missing:
        raise UserError(
            f"The run in {folder} has saved checkpoints that are no longer in {CheckpointFolder(folder).path}, and "
            "going on without them would wipe its records. Put them back, or choose another run_dir."
        )


def _run_dir_of(checkpoint: Path) -> Path | None:
    return checkpoint.parent.parent if checkpoint.parent.name == "checkpoints" else None
