"""What a resume may change about the run that wrote its checkpoint."""

from dataclasses import replace
from typing import Any

from detfit.config.compose import Request
from detfit.config.fields import Kind
from detfit.config.inherit import changes, inherit
from detfit.config.schema import Config
from detfit.errors import UserError
from detfit.loading.step_plan import Timeline
from detfit.messages import listing, logger
from detfit.runs.checkpoints import Checkpoint
from detfit.runs.resume import StartingPoint
from detfit.runs.state import RunState
from detfit.training.optim.schedule import build_schedule


def config_to_resume(request: Request, checkpoint: Checkpoint, start: StartingPoint) -> Config:
    """A branch has a mirror only if its command gives it one. A run that is resumed from a mirror keeps that one."""
    stored = checkpoint.config
    if start.is_branch:
        mirror = request.config.plain()["save"]["mirror"]
        if stored["save"]["mirror"] and not mirror:
            logger.info(
                "This is a branch, so it does not write to the first run's mirror. Add save.mirror to have one."
            )
        stored = stored | {"save": stored["save"] | {"mirror": mirror}}
    config = inherit(request, stored, checkpoint.typed_keys, "train")
    if start.mirror is None or "save.mirror" in request.typed_keys or config.save.mirror == start.mirror:
        return config
    interpolations = {key: text for key, text in config.interpolations.items() if key != "save.mirror"}
    if "resume" in interpolations:
        interpolations["save.mirror"] = interpolations["resume"]
    save = config.save.model_copy(update={"mirror": start.mirror})
    return config.model_copy(update={"save": save}).storing(interpolations)


def may_be_other_data(start: StartingPoint, checkpoint: Checkpoint, config: Config) -> bool:
    """Then even a finished run is this command's result only once the datasets have been compared."""
    is_taken_up = config.resume == "auto" and start.source_folder != start.folder
    moved = changes(checkpoint.config, config, Kind.OPERATIONAL)
    return is_taken_up or any(change.key.startswith("data.") for change in moved)


def refuse_changed_recipe(checkpoint: Checkpoint, config: Config) -> None:
    """A run may be extended or shortened, and its monitor corrected while that has picked no best checkpoint."""
    free = ["val.monitor", "val.mode"] if checkpoint.state.best_score is None else []
    least_epochs = checkpoint.timeline.epoch_of(checkpoint.step) + 1  # a step has to be left to finish the schedule
    if config.epochs >= least_epochs:
        free.append("epochs")
    if different := [change for change in changes(checkpoint.config, config, Kind.RECIPE) if change.key not in free]:
        notes = {"epochs": f" (the run has gone too far for that, and takes epochs={least_epochs} or more)"}
        raise UserError(
            "A resume cannot change the recipe:\n"
            + "".join(f"  {change}{notes.get(change.key, '')}\n" for change in different)
            + "Leave these out (resume=DIR alone is enough), or start a new run from the weights with init_from."
        )


def continue_from(
    checkpoint: Checkpoint, config: Config, fingerprint: dict[str, Any], steps_per_epoch: int
) -> tuple[Timeline, RunState]:
    """The timeline and the state to continue with, after any change of its data or its length."""
    old, step = checkpoint.timeline, checkpoint.step
    timeline, state = replace(old, epochs=config.epochs), replace(checkpoint.state)
    if fingerprint["train"] != checkpoint.fingerprint["train"]:
        timeline = Timeline(steps_per_epoch, config.epochs, origin_step=step, origin_epoch=old.epoch_of(step))
        logger.warning(f"The training data changed. The current epoch starts over on the new data, at step {step}.")
    if fingerprint["val"] != checkpoint.fingerprint["val"]:
        state = replace(state, best_score=None, best_step=None, stale_validations=0)
        logger.warning("The validation data changed, so earlier scores do not compare. The next one becomes the best.")
    if timeline.total_steps != old.total_steps:
        schedule = build_schedule(config.optim)
        before, after = (config.optim.lr * schedule(step, t.total_steps) for t in (old, timeline))
        how = "stretched" if timeline.total_steps > old.total_steps else "shortened"
        logger.info(
            f"The run now ends at step {timeline.total_steps}, not {old.total_steps}. The schedule is {how} to the "
            f"new length, so the learning rate goes from {before:.3g} to {after:.3g} here and anneals from there."
        )
    return timeline, state


def refuse_changed_data(old: dict[str, Any], new: dict[str, Any], allowed: bool) -> None:
    if old["classes"] != new["classes"]:
        raise UserError(
            f"The dataset's classes changed from [{listing(old['classes'], 30)}] to [{listing(new['classes'], 30)}]. "
            "Point data.root at the run's dataset, or start a new run from the weights with init_from."
        )
    if allowed or old == new:
        return
    lines = []
    for split in (split for split in ("train", "val") if old[split] != new[split]):
        before, after = old[split], new[split]
        counts = [f"{k} {before[k]} -> {after[k]}" for k in ("images", "instances") if before[k] != after[k]]
        lines.append(f"  {split}: {', '.join(counts) or 'the same counts, but other names, annotations or weights'}\n")
    raise UserError(
        f"The dataset is not the one that the run was trained on:\n{''.join(lines)}"
        "Point data.root at the run's dataset, or add allow_data_change=true."
    )
