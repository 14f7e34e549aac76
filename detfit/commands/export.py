"""`detfit export`."""

from pathlib import Path
from typing import Literal

from detfit.commands.command import Command
from detfit.config.checking import check_as
from detfit.config.compose import Request
from detfit.config.fields import Count, Location, Section, Stored
from detfit.errors import UserError


class Keys(Section):
    checkpoint: Stored | None
    output: Location | None
    batch: Count | Literal["any"] | None
    fixed: bool | tuple[Count, Count]
    fp16: bool


def run(request: Request) -> None:
    keys = check_as(Keys, request.command_values)
    output = Path(keys.output or "")
    if keys.checkpoint is None or output.suffix not in (".onnx", ".safetensors"):
        raise UserError(
            "export needs checkpoint=CKPT, and output=MODEL.onnx or, for the weights alone, output=MODEL.safetensors."
        )
    if output.suffix != ".onnx" and (keys.batch or keys.fixed or keys.fp16):
        raise UserError("batch, fixed and fp16 shape an ONNX graph. Leave them out, or set output=MODEL.onnx.")
    from detfit.jobs import export

    export.run(request, keys.checkpoint, output, keys.batch, keys.fixed, keys.fp16)


COMMAND = Command(
    "export",
    "write a model as an ONNX graph, or as a small file of weights",
    ("checkpoint=runs/first output=model.onnx", "checkpoint=runs/first output=engine.onnx fixed=true fp16=true"),
    run,
    job="detfit.jobs.export",
    config_keys=(),
)
