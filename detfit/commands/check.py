"""`detfit check`."""

from typing import Any

from detfit.commands.command import Command
from detfit.config.checking import check_as
from detfit.config.compose import Request
from detfit.config.fields import Location, Section


class Keys(Section):
    output: Location | None


def run(request: Request) -> dict[str, Any]:
    keys = check_as(Keys, request.command_values)
    from detfit.jobs import check

    return check.run(request, keys.output)


COMMAND = Command(
    "check",
    "show what a dataset holds, what is wrong with it, and how it would be trained",
    ("data.root=my_dataset",),
    run,
    job="detfit.jobs.check",
    config_keys=("run_dir",),
    usual_keys=("data.root", "data.format"),
    experiment="coco_seg",
)
