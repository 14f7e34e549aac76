"""Under torchrun or SLURM every rank starts from its own command line. They check that they mean the same job."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from detfit.config.checking import flatten
from detfit.config.compose import Request
from detfit.config.targets import add_to_import_path
from detfit.data.intake import load_dataset
from detfit.distributed import collectives
from detfit.distributed.activity import Activity
from detfit.errors import UserError
from detfit.messages import listing
from detfit.runs.checkpoints import BEST, CheckpointFolder
from detfit.runs.folder import locked
from detfit.runs.mirror import RECORDS
from detfit.runs.state import TrainResult
from detfit.storage import atomic_write, writing_to
from detfit.training.setup.job import Job
from detfit.training.setup.limits import limited_data

_MAY_DIFFER = ("trainer.devices", "data.workers", "run_dir", "resume", "init_from")  # rank 0 alone uses the paths


def require_same_request(request: Request) -> None:
    own = {key: value for key, value in flatten(request.plain()).items() if key not in _MAY_DIFFER}
    _require_same(own, "config", "Start every rank with the same command, from the same folder.")


def hand_newest_run_to_rank_0(run_dir: Path, activity: Activity) -> None:
    """Nodes may each have their own disk, and an elastic job can make another node rank 0 at any restart."""
    folder, step, own = CheckpointFolder(run_dir), -1, {}
    with suppress(OSError):  # other ranks need no access
        step = folder.newest_step()
    steps = collectives.all_gather(step)
    if not (holder := steps.index(max(steps))):
        return
    with activity.during("set-up: the newest checkpoint", long_call=True):
        if collectives.rank() == holder:
            paths = [*(run_dir / name for name in RECORDS), folder.path / BEST, folder.for_step(step)]
            own = {path.relative_to(run_dir): path.read_bytes() for path in paths if path.exists()}
        if by_rank := collectives.gather(own):
            with writing_to(run_dir), locked(run_dir):
                folder.path.mkdir(exist_ok=True)
                for name, content in by_rank[holder].items():
                    with atomic_write(run_dir / name) as file:
                        file.write(content)


def share_job(prepare: Callable[[], Job | TrainResult], activity: Activity) -> Job | TrainResult:
    """Rank 0 prepares the job for all. The others read the dataset themselves, to show that they see the same."""
    prepared: Job | TrainResult | None = None
    if collectives.rank() == 0:
        with activity.during("set-up: data and weights", long_call=True):
            prepared = prepare()
    light = replace(prepared, dataset=replace(prepared.dataset, splits={})) if isinstance(prepared, Job) else prepared
    job: Job | TrainResult = collectives.broadcast(light)
    if not isinstance(job, Job):
        return job

    with activity.during("set-up: data", long_call=True):
        if isinstance(prepared, Job):
            job = prepared
        else:
            add_to_import_path(job.config.config_dir)
            job = replace(job, dataset=limited_data(load_dataset(job.config.data), job.config))
        fingerprint = flatten(job.dataset.fingerprint())
    _require_same(fingerprint, "dataset", "Give every node the same copy of it.")
    return job


def _require_same(own: dict[str, Any], what: str, remedy: str) -> None:
    first, *others = collectives.all_gather(own)
    for rank, other in enumerate(others, 1):
        pairs = {key: (first.get(key), other.get(key)) for key in first | other}
        if different := [f"{key} ({a} and {b})" for key, (a, b) in pairs.items() if a != b]:
            raise UserError(f"Rank 0 and rank {rank} disagree on the {what}: {listing(different)}. {remedy}")
