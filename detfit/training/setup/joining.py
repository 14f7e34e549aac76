"""Under torchrun or SLURM every rank starts from its own command line. They check that they mean the same job."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from detfit.config.checking import flatten
from detfit.config.compose import Request
from detfit.config.targets import add_to_import_path
from detfit.datasets.intake import load_dataset
from detfit.datasets.splits.leaks import without_trained_images
from detfit.distributed import collectives
from detfit.distributed.activity import Activity
from detfit.errors import StoppedError, UserError
from detfit.loading.own_datasets import read_own_dataset
from detfit.messages import listing
from detfit.redaction import CONCEALED
from detfit.runs.checkpoints import BEST, CheckpointFolder
from detfit.runs.folder import RECORDS, run_in
from detfit.runs.state import TrainResult
from detfit.storage import writing_to
from detfit.training.setup.job import Job
from detfit.training.setup.limits import limited_data

_MAY_DIFFER = ("trainer.devices", "data.workers", "run_dir", "resume", "init_from")  # rank 0 alone uses the paths


def require_same_request(request: Request) -> None:
    """A path counts by its value, also where a variable gives it."""
    config = request.config
    paths = {"data.root": config.data.root, "checkpoint": config.checkpoint, "source": config.source}
    own = {key: value for key, value in (flatten(request.plain()) | paths).items() if key not in _MAY_DIFFER}
    _require_same(own, "config", "Start every rank with the same command, from the same folder.")


def newest_run_of_other_nodes(run_dir: Path, activity: Activity, held: ExitStack) -> Path | None:
    """On rank 0, a temporary copy of the `run_dir` that is furthest, unless that is its own.

    Nodes may each have their own disk, and an elastic job can make another node rank 0 at any restart.
    """
    folder, step, run_id = CheckpointFolder(run_dir), -1, None
    with suppress(OSError), activity.during("set-up: the newest checkpoint", long_call=True):  # access is optional
        if (step := folder.newest_step()) >= 0 and (run := run_in(run_dir)):
            run_id = run.id
    steps, run_ids = zip(*collectives.all_gather((step, run_id)), strict=True)
    if len(ranks := {run_id: run_ids.index(run_id) for run_id in run_ids if run_id}) > 1:
        runs = listing(f"run {run_id} at rank {rank}" for run_id, rank in ranks.items())
        raise UserError(f"The nodes have different runs in {run_dir}: {runs}. Move one away, or use another run_dir.")
    if not (holder := steps.index(max(steps))):
        return None
    with activity.during("set-up: the newest checkpoint", long_call=True):
        own = {}
        if collectives.rank() == holder:
            paths = [*(run_dir / name for name in RECORDS), folder.path / BEST, folder.for_step(step)]
            own = {path.relative_to(run_dir): path.read_bytes() for path in paths if path.exists()}
        if not (by_rank := collectives.gather(own)):
            return None
        copy = Path(held.enter_context(TemporaryDirectory()))
        with writing_to(copy):
            CheckpointFolder(copy).path.mkdir()
            for name, content in by_rank[holder].items():
                (copy / name).write_bytes(content)
        return copy


def share_job(prepare: Callable[[], Job | TrainResult], activity: Activity) -> Job | TrainResult:
    """Rank 0 prepares the job for all. The others read the dataset themselves, to show that they see the same."""
    prepared: Job | TrainResult | StoppedError | None = None
    if collectives.rank() == 0:
        with activity.during("set-up: data and weights", long_call=True):
            try:
                prepared = prepare()
            except StoppedError as stop:  # which all ranks raise together
                prepared = stop
    light = replace(prepared, dataset=replace(prepared.dataset, splits={})) if isinstance(prepared, Job) else prepared
    job: Job | TrainResult | StoppedError | None
    job, concealed = collectives.broadcast((light, CONCEALED))
    CONCEALED.update(concealed)
    if isinstance(job, StoppedError):
        raise job
    if isinstance(job, TrainResult):
        return job
    assert job is not None

    with activity.during("set-up: data", long_call=True):
        if isinstance(prepared, Job):
            job = prepared
        else:
            add_to_import_path(job.config.config_dir)
            dataset = without_trained_images(
                load_dataset(job.config.data, read_own=read_own_dataset), job.trained_on, job.config.data
            )
            job = replace(job, dataset=limited_data(dataset, job.config))
        fingerprint = flatten(job.dataset.fingerprint())
    _require_same(fingerprint, "dataset", "Give every node the same copy of it.")
    return job


def _require_same(own: dict[str, Any], what: str, remedy: str) -> None:
    first, *others = collectives.all_gather(own)
    for rank, other in enumerate(others, 1):
        pairs = {key: (first.get(key), other.get(key)) for key in first | other}
        if different := [f"{key} ({a} and {b})" for key, (a, b) in pairs.items() if a != b]:
            raise UserError(f"Rank 0 and rank {rank} disagree on the {what}: {listing(different)}. {remedy}")
