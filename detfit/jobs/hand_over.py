"""Finding the newest checkpoint among nodes that share no disk."""

from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from detfit.distributed import collectives
from detfit.distributed.activity import Activity
from detfit.errors import UserError
from detfit.messages import listing
from detfit.runs.checkpoints import BEST, CheckpointFolder
from detfit.runs.folder import RECORDS, run_in
from detfit.storage import writing_to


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
