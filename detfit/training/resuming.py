"""Finding the checkpoint to go on from, and deciding what may differ from the run that wrote it."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from detfit.config.inherit import changes
from detfit.config.schema import Config, Kind
from detfit.data.plan import Timeline
from detfit.errors import UserError
from detfit.messages import listing, logger
from detfit.storage import OUTPUT_MARKER, atomic_copy
from detfit.training.checkpoints import BEST, Checkpoint, CheckpointFolder, read_checkpoint
from detfit.training.job import RunState
from detfit.training.optimizer import lr_factor
from detfit.training.records import METRICS, copy_records
from detfit.training.run_folder import CONFIG, FINDINGS, locked


@dataclass(frozen=True)
class Origin:
    """Where a run starts. `folder` is locked; it is None when the run is to get a new folder under runs/."""

    folder: Path | None
    checkpoint: Checkpoint | None = None

    @property
    def source_folder(self) -> Path | None:
        return _run_dir_of(self.checkpoint.path) if self.checkpoint else None


def find_origin(config: Config, held: ExitStack) -> Origin:
    """A folder that exists is locked before it is read, so that what is found there stays true."""
    run_dir = Path(config.run_dir) if config.run_dir else None
    if config.resume == "auto":
        if run_dir is None:
            raise UserError("resume=auto looks for checkpoints in run_dir, which is not set. Add run_dir=DIR.")
        if not CheckpointFolder(run_dir).files():
            return Origin(_claim_unused(run_dir, held, restart=True))
        given = run_dir
    elif config.resume is None:
        return Origin(run_dir and _claim_unused(run_dir, held))
    else:
        given = Path(config.resume)

    if not given.exists():
        raise UserError(
            f"resume={given} does not exist. Give a run folder or a checkpoint, or use resume=auto run_dir=DIR."
        )
    source = (
        given
        if given.is_dir() and given.name != "checkpoints"
        else _run_dir_of(given / "_" if given.is_dir() else given)
    )
    in_place = source is not None and (run_dir is None or run_dir.resolve() == source.resolve())
    if given.is_dir() and not (source and CheckpointFolder(source).files()):
        raise UserError(
            f"{given} holds no checkpoint. Give a run folder that has some, or use resume=auto run_dir=DIR."
        )
    if source is not None and in_place:
        held.enter_context(locked(source))
    named = None if given.is_dir() else read_checkpoint(given)
    if named and not named.resumable:
        raise UserError(f"{given} holds weights only, so it cannot be resumed. Start a run from it with init_from.")
    newest = CheckpointFolder(source).newest_sound() if source and (in_place or not named) else None
    if named and newest and named.position < newest.position:
        raise UserError(
            f"{given} is at step {named.step}, behind that run's newest checkpoint at step {newest.step}. Going on in "
            "the same folder would overwrite the later work. Add run_dir=NEW_DIR, or resume the folder itself."
        )
    return Origin(source if in_place else run_dir and _claim_unused(run_dir, held), named or newest)


def refuse_changed_recipe(checkpoint: Checkpoint, config: Config) -> None:
    different = [
        c for c in changes(checkpoint.config, config, Kind.RECIPE) if not (c.key == "epochs" and c.new > c.old)
    ]
    if different:
        raise UserError(
            "A resume cannot change the recipe:\n"
            + "".join(f"  {change}\n" for change in different)
            + "Leave these out (resume=DIR alone is enough), or start a new run from the weights with init_from."
        )


def go_on(
    checkpoint: Checkpoint, config: Config, fingerprint: dict[str, Any], steps_per_epoch: int
) -> tuple[Timeline, RunState]:
    """The timeline and the state to continue with, after any change of data or extension."""
    old, step = checkpoint.timeline, checkpoint.step
    timeline, state = replace(old, epochs=config.epochs), replace(checkpoint.state)
    if fingerprint != checkpoint.fingerprint:
        _refuse_changed_data(checkpoint.fingerprint, fingerprint, config.allow_data_change)
        if fingerprint["train"] != checkpoint.fingerprint["train"]:
            timeline = Timeline(steps_per_epoch, config.epochs, origin_step=step, origin_epoch=old.epoch_of(step))
            logger.warning(f"The training data changed. The current epoch starts over on the new data, at step {step}.")
        if fingerprint["val"] != checkpoint.fingerprint["val"]:
            state = replace(state, best_score=None, best_step=None, stale_validations=0)
            logger.warning(
                "The validation data changed, so earlier scores do not compare. The next one becomes the best."
            )
    if timeline.total_steps != old.total_steps:
        before, after = (config.optim.lr * lr_factor(config.optim, step, t.total_steps) for t in (old, timeline))
        logger.info(
            f"The run now ends at step {timeline.total_steps}, not {old.total_steps}. The schedule is stretched to the "
            f"new length, so the learning rate goes from {before:.3g} to {after:.3g} here and anneals again."
        )
    return timeline, state


def restore_folder(origin: Origin, folder: Path, keep: int) -> None:
    """Bring the folder's records and checkpoint names in line with the checkpoint."""
    checkpoint, source = origin.checkpoint, origin.source_folder
    if checkpoint is None:
        copy_records(folder, folder, step=0, epochs_closed=0)
        return
    copy_records(source or folder, folder, checkpoint.step, checkpoint.state.epochs_closed)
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
    try:
        return read_checkpoint(path).step
    except UserError:
        return None


def _run_dir_of(checkpoint: Path) -> Path | None:
    return checkpoint.parent.parent if checkpoint.parent.name == "checkpoints" else None


def _claim_unused(folder: Path, held: ExitStack, restart: bool = False) -> Path:
    """A start that failed before its first step leaves nothing worth keeping. `restart` also gives up logged steps."""
    ours = (folder / OUTPUT_MARKER).exists()
    if ours:
        held.enter_context(locked(folder))
    logged = (folder / METRICS).exists() and (folder / METRICS).stat().st_size > 0
    if (
        CheckpointFolder(folder).files()
        or (logged and not (ours and restart))
        or (not ours and (folder / CONFIG).exists())
    ):
        raise UserError(f"{folder} already holds a run. Add resume=auto to go on with it, or choose another run_dir.")
    if not ours:
        held.enter_context(locked(folder))
    return folder


def _refuse_changed_data(old: dict[str, Any], new: dict[str, Any], allowed: bool) -> None:
    if old["classes"] != new["classes"]:
        raise UserError(
            f"The dataset's classes changed from [{listing(old['classes'], 30)}] to [{listing(new['classes'], 30)}]. "
            "Point data.root at the run's dataset, or start a new run from the weights with init_from."
        )
    if allowed:
        return
    lines = []
    for split in ("train", "val"):
        counts = [
            f"{key} {old[split][key]} -> {new[split][key]}"
            for key in ("images", "instances")
            if old[split][key] != new[split][key]
        ]
        if old[split] != new[split]:
            lines.append(
                f"  {split}: {', '.join(counts) or 'the same counts, but other file names, annotations or weights'}\n"
            )
    raise UserError(
        f"The dataset is not the one that the run was trained on:\n{''.join(lines)}"
        "Point data.root at the run's dataset, or add allow_data_change=true."
    )
