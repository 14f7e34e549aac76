"""A command succeeds only once the mirror and the logger have all of its run."""

from collections.abc import Iterable
from pathlib import Path

from detfit.errors import OutageError
from detfit.messages import command_line


def require_delivered(lacking: Iterable[str | None], run_dir: Path, mirror: str | None) -> None:
    """`lacking` has a sentence for each place that is behind."""
    if sentences := [sentence for sentence in lacking if sentence]:
        resume = [f"resume={run_dir}", f"save.mirror={mirror}"] if mirror else [f"resume={run_dir}"]
        raise OutageError(
            f"{' '.join(sentences)}\nThe run is whole in {run_dir}. Keep that folder, and send the rest with:\n"
            f"  {command_line('train', *resume)}"
        )
