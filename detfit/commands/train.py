"""`detfit train`."""

from typing import TYPE_CHECKING

from detfit.commands.command import Command
from detfit.config.compose import Request

if TYPE_CHECKING:
    from detfit.runs.state import TrainResult


def run(request: Request) -> "TrainResult":
    from detfit.jobs import train

    return train.run(request)


COMMAND = Command(
    "train",
    "fine-tune a model, with a recipe that is worked out from the dataset",
    (
        "data.root=my_dataset run_dir=runs/first",
        "resume=runs/first trainer.devices=4",
        "--multirun data.root=my_dataset seed=0,1,2",
    ),
    run,
    job="detfit.jobs.train",
    config_keys=("run_dir", "resume", "init_from", "stop_at_step", "allow_data_change"),
    usual_keys=("data.root", "size", "epochs", "batch_size", "trainer.devices", "exact", "save.mirror"),
    experiment="coco_seg",
    has_ranks=True,
)
