"""Bringing a run folder in line with the checkpoint that its run starts from."""

from contextlib import suppress
from pathlib import Path

from detfit.config.schema import Config
from detfit.errors import UserError
from detfit.messages import logger
from detfit.runs.checkpoints import BEST, CheckpointFolder, copy_for_branch, read_checkpoint
from detfit.runs.folder import FINDINGS, LOGGER_IDS, REPORT, require_own_folder, write_identity
from detfit.runs.locks import mark_as_output
from detfit.runs.records import copy_records
from detfit.runs.resume import StartingPoint
from detfit.storage import atomic_copy


def restore_folder(start: StartingPoint, folder: Path, config: Config) -> Path | None:
    """Returns where in the folder the checkpoint now is."""
    require_own_folder(folder, start.run)
    mark_as_output(folder)
    write_identity(folder, start.run)
    checkpoint, source = start.checkpoint, start.source_folder
    if checkpoint is None:
        copy_records(folder, folder, step=0, epochs_closed=0, validated_step=-1)
        if (failed := CheckpointFolder(folder)).has_only_the_start():  # which this start may make of another model
            for file in (folder / FINDINGS, folder / REPORT, *sorted(failed.files())):
                file.unlink(missing_ok=True)
        return None
    copy_records(source or folder, folder, *checkpoint.position)
    checkpoints, best_step, saved = CheckpointFolder(folder), checkpoint.state.best_step, checkpoint.path
    checkpoints.path.mkdir(exist_ok=True)

    def copy_checkpoint(original: Path, copy: Path) -> None:
        if start.is_branch:
            copy_for_branch(original, copy, start.run, config)
        else:
            atomic_copy(original, copy)

    if source != folder:
        others = [] if start.is_branch else [REPORT, *LOGGER_IDS]
        best = CheckpointFolder(source).path / BEST if source else None
        if best and best.exists() and _step_of(best) == best_step:
            copy_checkpoint(best, checkpoints.path / BEST)
            others.append(FINDINGS)
        elif best_step not in (None, checkpoint.step):
            logger.warning(
                f"The best weights so far (step {best_step}) are gone; best.ckpt appears once they are beaten."
            )
        copy_checkpoint(checkpoint.path, saved := checkpoints.for_step(checkpoint.step))
        for name in others:
            if source and (source / name).exists():
                atomic_copy(source / name, folder / name)
    # A kill can fall between writing a checkpoint and giving it its other names.
    checkpoints.publish(saved, is_best=best_step == checkpoint.step, keep=config.save.keep)
    return saved


def _step_of(path: Path) -> int | None:
    with suppress(UserError):
        return read_checkpoint(path).step
    return None
