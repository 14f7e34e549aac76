"""Under torchrun or SLURM every rank starts from its own command line. They check that they mean the same job."""

import time
from pathlib import Path
from typing import Any

from detfit.config.checking import flatten
from detfit.config.compose import Request
from detfit.distributed import collectives
from detfit.distributed.activity import Activity
from detfit.errors import UserError
from detfit.messages import listing
from detfit.runs.locks import lock_holder

_MAY_DIFFER = ("trainer.devices", "data.workers", "run_dir", "resume", "init_from")  # rank 0 alone uses the paths
_FILE_SYSTEM_LAG_SECONDS = 5


def require_same_request(request: Request) -> None:
    """The dataset's path counts by its value, also where a variable gives it."""
    values = flatten(request.plain()) | {"data.root": request.config.data.root}
    own = {key: value for key, value in values.items() if key not in _MAY_DIFFER}
    require_same(own, "config", "Start every rank with the same command, from the same folder.")


def require_same(own: dict[str, Any], what: str, remedy: str) -> None:
    first, *others = collectives.all_gather(own)
    for rank, other in enumerate(others, 1):
        pairs = {key: (first.get(key), other.get(key)) for key in first | other}
        if different := [f"{key} ({a} and {b})" for key, (a, b) in pairs.items() if a != b]:
            raise UserError(f"Rank 0 and rank {rank} disagree on the {what}: {listing(different)}. {remedy}")


def require_shared(folder: Path, activity: Activity) -> None:
    """All ranks call this, once rank 0 has locked the folder."""
    holder = collectives.broadcast(lock_holder(folder))
    deadline = time.monotonic() + _FILE_SYSTEM_LAG_SECONDS
    while lock_holder(folder) != holder and time.monotonic() < deadline:
        activity.enter("set-up: looking for run_dir")
        time.sleep(0.2)
    sees = collectives.all_gather(lock_holder(folder) == holder)
    if not all(sees):
        raise UserError(
            f"Rank {listing(rank for rank, seen in enumerate(sees) if not seen)} cannot see what rank 0 wrote to "
            f"{folder}. Put run_dir on a file system that all nodes share."
        )
