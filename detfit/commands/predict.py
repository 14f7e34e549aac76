"""`detfit predict`."""

from typing import Literal

from detfit.commands.command import Command
from detfit.config.checking import check_as
from detfit.config.compose import Request
from detfit.config.fields import Fraction, Location, Section, Stored


class Keys(Section):
    checkpoint: Stored | None
    source: Location | None
    threshold: Fraction | None
    pictures: bool
    to: Literal["coco", "yolo", "labelme"] | None


def run(request: Request) -> None:
    keys = check_as(Keys, request.command_values)
    from detfit.jobs.predict import Prediction
    from detfit.jobs.runner import run_job

    run_job(Prediction(request, keys.checkpoint, keys.source, keys.threshold, keys.pictures, keys.to))


COMMAND = Command(
    "predict",
    "find objects in images or videos",
    ("checkpoint=runs/first source=photos run_dir=found", "checkpoint=runs/first source=photos to=labelme"),
    run,
    job="detfit.jobs.predict",
    config_keys=("run_dir",),
    usual_keys=("trainer.devices", "data.classes", "model.max_detections"),
    has_ranks=True,
)
