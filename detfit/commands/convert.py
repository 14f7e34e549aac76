"""`detfit convert`."""

from pathlib import Path
from typing import Literal

from detfit.commands.command import Command
from detfit.config.checking import check_as
from detfit.config.compose import Request
from detfit.config.fields import Location, Section
from detfit.errors import UserError


class Keys(Section):
    to: Literal["coco", "yolo", "labelme"] | None
    output: Location | None


def run(request: Request) -> None:
    keys = check_as(Keys, request.command_values)
    if keys.to is None or keys.output is None:
        raise UserError("convert needs to=coco|yolo|labelme, and output=DIR, a new or empty folder.")
    from detfit.jobs import convert

    convert.run(request.config.data, request.auto_keys, keys.to, Path(keys.output), request.config.mask_format)


COMMAND = Command(
    "convert",
    "write a dataset, as it was read and repaired, in another format",
    ("data.root=my_dataset to=yolo output=my_yolo",),
    run,
    job="detfit.jobs.convert",
    config_keys=(),
    usual_keys=("data.root", "data.format", "data.classes"),
)
