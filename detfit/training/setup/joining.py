"""Under torchrun or SLURM every rank starts from its own command line. They check that they mean the same job."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from detfit.config.checking import flatten
from detfit.config.compose import Request
from detfit.config.targets import add_to_import_path
from detfit.data.intake import load_dataset
from detfit.distributed import collectives
from detfit.distributed.activity import Activity
from detfit.errors import UserError
from detfit.messages import listing
from detfit.runs.folder import lock_holder
from detfit.runs.state import TrainResult
from detfit.training.setup.job import Job
from detfit.training.setup.limits import limited_data

_MAY_DIFFER = ("trainer.devices", "data.workers")
_FILE_SYSTEM_LAG_SECONDS = 5


def require_same_request(request: Request) -> None:
    own = {key: value for key, value in flatten(request.plain()).items() if key not in _MAY_DIFFER}
    _require_same(own, "config", "Start every rank with the same command, from the same folder.")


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

    holder = collectives.broadcast(lock_holder(job.run_dir))
    deadline = time.monotonic() + _FILE_SYSTEM_LAG_SECONDS
    while lock_holder(job.run_dir) != holder and time.monotonic() < deadline:
        activity.enter("set-up: looking for run_dir")
        time.sleep(0.2)
    sees = collectives.all_gather(lock_holder(job.run_dir) == holder)
    if not all(sees):
        raise UserError(
            f"Rank {listing(rank for rank, seen in enumerate(sees) if not seen)} cannot see what rank 0 wrote to "
            f"{job.run_dir}. Put run_dir on a file system that all nodes share."
        )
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
