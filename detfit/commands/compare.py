"""`detfit compare`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from detfit.commands.command import Command
from detfit.config.checking import check_as
from detfit.config.compose import Request
from detfit.config.fields import Section, Stored, as_list


class Keys(Section):
    runs: Annotated[list[Stored], BeforeValidator(as_list)]
    split: Literal["val", "test"]


def run(request: Request) -> dict[str, Any]:
    """Returns the content of comparison.json."""
    keys = check_as(Keys, request.command_values)
    from detfit.jobs.compare import Comparison
    from detfit.jobs.runner import run_job

    return run_job(Comparison(request, keys.runs, keys.split))


COMMAND = Command(
    "compare",
    "score several runs on the same images, and show what differs",
    ("runs=[runs/first,runs/second] run_dir=runs/compared", "runs=runs/sweep split=test"),
    run,
    job="detfit.jobs.compare",
    config_keys=("run_dir",),
    usual_keys=("data.root", "trainer.devices"),
    has_ranks=True,
)
