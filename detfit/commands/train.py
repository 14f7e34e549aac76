"""`detfit train`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from detfit.commands.command import Command
from detfit.config.checking import check_as
from detfit.config.compose import Request, compose
from detfit.config.fields import Section, Stored
from detfit.config.overrides import key_of
from detfit.config.recipes import on_recipe

if TYPE_CHECKING:
    from detfit.runs.state import TrainResult


class Keys(Section):
    recipe: Stored


def request_on_recipe(overrides: Sequence[str], config_dir: str | Path | None) -> Request:
    own = compose([override for override in overrides if key_of(override) in ("recipe", "trust_code")])
    keys = check_as(Keys, own.command_values)
    from detfit.runs.settings import read_settings

    return on_recipe(read_settings(keys.recipe), overrides, config_dir, own.config.trust_code)


def run(request: Request) -> "TrainResult":
    from detfit.jobs import train

    return train.run(request)


COMMAND = Command(
    "train",
    "fine-tune a model, with a recipe that is worked out from the dataset",
    (
        "data.root=my_dataset run_dir=runs/first",
        "resume=runs/first trainer.devices=4",
        "recipe=runs/first optim.lr=5e-4 run_dir=runs/second",
        "--multirun data.root=my_dataset seed=0,1,2",
    ),
    run,
    job="detfit.jobs.train",
    config_keys=("run_dir", "resume", "init_from", "stop_at_step", "allow_data_change"),
    usual_keys=("data.root", "size", "epochs", "batch_size", "trainer.devices", "exact", "save.mirror"),
    experiment="coco_seg",
    has_ranks=True,
)
