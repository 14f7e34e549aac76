"""Starting a broken job again from its last checkpoint, on this machine."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from detfit.distributed.topology import Topology
from detfit.errors import BrokenJobError
from detfit.messages import logger
from detfit.runs.checkpoints import CheckpointFolder
from detfit.runs.records import SYSTEM, append_rows
from detfit.runs.restore import restore_folder
from detfit.runs.resume import StartingPoint
from detfit.runs.state import TrainResult
from detfit.storage import writing_to
from detfit.training.setup.finished import deliver
from detfit.training.setup.job import Job
from detfit.training.setup.prepare import announce_start

_FAILURES_OF_A_BAD_DEVICE = 2


def with_restarts(start: Callable[[Job, Topology], TrainResult], job: Job, topology: Topology) -> TrainResult:
    """The dataset is not read again, so an outage of its disk cannot change it."""
    devices, most = list(topology.gpus or range(topology.ranks)), job.config.guards.restarts
    earlier: list[tuple[str, int]] = []
    by_device: Counter[int] = Counter()
    while True:
        try:
            return start(job, topology)
        except BrokenJobError as error:
            by_device.update(devices[rank] for rank in error.culprits)
            sound = [device for device in devices if by_device[device] < _FAILURES_OF_A_BAD_DEVICE] or devices
            # Before the first step no image can be to blame, so another set of devices is worth a try.
            is_repeat = (error.kind, error.step) in earlier and (error.step > 0 or sound == devices)
            if is_repeat or len(earlier) == most:
                raise
            earlier.append((error.kind, error.step))
            left_out, devices = [device for device in devices if device not in sound], sound
            topology = Topology(len(devices), len(devices), 1, tuple(devices) if topology.gpus else ())
            reason = error.kind + "".join(f"; device {device} has failed twice, and is left out" for device in left_out)
            logger.warning(f"{error}\nRestart {len(earlier)} of {most} (guards.restarts): {reason}.")
            with writing_to(job.run_dir):
                job = _from_last_checkpoint(job)
                append_rows(job.run_dir / SYSTEM, [{"event": "restart", "step": error.step, "reason": reason}])
                result = TrainResult.of(job.run_dir, job.first_step, job.state, job.config.epochs)
                if result.finished or job.first_step == job.config.stop_at_step:
                    deliver(job.run_dir, job.run, job.state.position(job.first_step), job.config, job.lease)
                    return result
                announce_start(job, topology, [])


def _from_last_checkpoint(job: Job) -> Job:
    checkpoint = CheckpointFolder(job.run_dir).newest_intact()
    restore_folder(StartingPoint(job.run, job.run_dir, checkpoint), job.run_dir, job.config)
    if checkpoint is None:
        return job
    # What a resume has changed in the state, as for new data, is not yet in the checkpoint that it came from.
    state = job.state if checkpoint.position == job.state.position(job.first_step) else checkpoint.state
    return replace(job, state=state, first_step=checkpoint.step, checkpoint=checkpoint.path)
