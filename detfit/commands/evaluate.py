"""`detfit eval`."""

from pathlib import Path
from typing import Any, Literal

from detfit.commands.command import Command
from detfit.config.checking import check_as
from detfit.config.compose import Request
from detfit.config.fields import Location, Section, Stored
from detfit.errors import UserError
from detfit.garbage import collector_paused


class Keys(Section):
    checkpoint: Stored | None
    split: Literal["train", "val", "test"]
    annotations: Location | None
    predictions: Location | None
    baseline: Stored | None


def run(request: Request) -> dict[str, Any]:
    """Returns the content of metrics.json."""
    keys = check_as(Keys, request.command_values)
    from detfit.jobs.evaluate import ModelEvaluation, evaluate_results
    from detfit.jobs.runner import run_job

    names_model = keys.checkpoint or {"model", "experiment"} & set(request.typed_keys)
    if names_model and not (keys.annotations or keys.predictions):
        return run_job(ModelEvaluation(request, keys.checkpoint, keys.split, keys.baseline))
    if keys.annotations and keys.predictions and not keys.checkpoint:
        with collector_paused():
            return evaluate_results(request.config, Path(keys.annotations), keys.predictions, keys.baseline)
    raise UserError(
        "eval needs either checkpoint=CKPT, a pretrained model=NAME, "
        "or both annotations=GT.json and predictions=RESULTS.json."
    )


COMMAND = Command(
    "eval",
    "score a model on a dataset, or a results file against annotations",
    (
        "checkpoint=runs/first split=test",
        "checkpoint=runs/second baseline=runs/first",
        "annotations=truth.json predictions=results.json",
    ),
    run,
    job="detfit.jobs.evaluate",
    config_keys=("run_dir",),
    usual_keys=("data.root", "trainer.devices"),
    has_ranks=True,
)
