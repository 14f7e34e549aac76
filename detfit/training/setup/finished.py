"""A resume that has no step left to take. It still delivers what the last start could not."""

from contextlib import ExitStack
from pathlib import Path

from detfit.config.schema import Config
from detfit.distributed.activity import Activity
from detfit.distributed.retry import RetryPolicy
from detfit.runs.checkpoints import Checkpoint
from detfit.runs.folder import write_config
from detfit.runs.identity import Identity
from detfit.runs.lease import Lease
from detfit.runs.resume import StartingPoint
from detfit.runs.state import Position, TrainResult
from detfit.runs.store import stoppable
from detfit.storage import writing_to
from detfit.training.setup.places import occupy
from detfit.training.tracking.delivery import require_delivered
from detfit.training.tracking.feed import UNSENT, LoggerFeed
from detfit.training.tracking.loggers import build_logger
from detfit.training.tracking.uploader import Uploader


def why_done(checkpoint: Checkpoint, epochs: int, stop_at_step: int | None) -> str | None:
    state, step = checkpoint.state, checkpoint.step
    if state.stopped_early:
        return f"The run is already finished, at step {step}. It stopped early; go on from it with init_from."
    if state.is_finished(epochs):
        return f"The run is already finished, at step {step}. A larger epochs extends it."
    if stop_at_step is not None and stop_at_step <= step:
        return f"The run is at step {step}, so stop_at_step={stop_at_step} is reached."
    return None


def finish(start: StartingPoint, checkpoint: Checkpoint, config: Config, held: ExitStack) -> TrainResult:
    lease = Lease(start.run.id)
    config, _ = occupy(start, config, lease, held)
    folder = Path(str(config.run_dir))
    if start.source_folder != folder:
        with writing_to(folder):
            write_config(folder, config)
    deliver(folder, start.run, checkpoint.position, config, lease)
    return TrainResult.of(folder, checkpoint.step, checkpoint.state, config.epochs)


def deliver(folder: Path, run: Identity, saved: Position, config: Config, lease: Lease) -> None:
    """Bring the mirror and the logger up to the checkpoint. The run may have ended during an outage."""
    retries = RetryPolicy(config.guards.outage_seconds, Activity())
    lacking = []
    with stoppable():
        if config.save.mirror:
            uploader = Uploader(config.save.mirror, folder, run, lease, retries)
            uploader.catch_up(saved)
            lacking.append(uploader.finish())
        if (folder / UNSENT).exists():
            own_logger = build_logger(config, folder, saved.step, rank=0)
            feed = LoggerFeed(own_logger, folder, saved.step, retries.activity)
            lacking.append(feed.finish(retries.seconds))
            own_logger.finalize("success")
    require_delivered(lacking, folder, config.save.mirror)
