"""`detfit export`."""

from pathlib import Path

from detfit.commands.command import Command
from detfit.config.checking import check_as
from detfit.config.compose import Request
from detfit.config.fields import Location, Section, Stored
from detfit.errors import UserError


class Keys(Section):
    checkpoint: Stored | None
    output: Location | None


def run(request: Request) -> None:
    keys = check_as(Keys, request.command_values)
    output = Path(keys.output or "")
    if keys.checkpoint is None or output.suffix not in (".onnx", ".safetensors"):
        raise UserError(
            "export needs checkpoint=CKPT, and output=MODEL.onnx or, for the weights alone, output=MODEL.safetensors."
        )
    from detfit.jobs import export

    export.run(request, keys.checkpoint, output)


COMMAND = Command(
    "export",
    "write a model as an ONNX graph, or as a small file of weights",
    ("checkpoint=runs/first output=model.onnx",),
    run,
    job="detfit.jobs.export",
    config_keys=(),
)
