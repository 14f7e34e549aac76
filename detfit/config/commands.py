"""The commands, and the settings that belong to only some of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from detfit.config.compose import Request, compose
from detfit.errors import UserError


@dataclass(frozen=True)
class Command:
    module: str
    usages: tuple[str, ...]
    own_keys: tuple[str, ...]
    has_ranks: bool = False


COMMANDS = {
    "train": Command(
        "train",
        ("+experiment=coco_seg [data.root=DIR]", "resume=RUN_DIR_OR_CKPT [trainer.devices=4]"),
        ("run_dir", "resume", "init_from", "stop_at_step", "allow_data_change"),
        has_ranks=True,
    ),
    "eval": Command(
        "evaluate",
        (
            "checkpoint=CKPT [data.root=DIR] [split=test] run_dir=OUT",
            "model=detr data.root=DIR run_dir=OUT",
            "annotations=GT.json predictions=RESULTS.json run_dir=OUT",
            "... baseline=CKPT_OR_RESULTS.json",
        ),
        ("run_dir", "checkpoint", "split", "annotations", "predictions", "baseline"),
        has_ranks=True,
    ),
    "check": Command("check", ("data.root=DIR [output=FILE.json]",), ("run_dir", "output")),
    "predict": Command(
        "predict",
        (
            "checkpoint=CKPT source=FILE_OR_DIR_OR_GLOB run_dir=OUT [trainer.devices=4] [pictures=false]",
            "... to=coco|yolo|labelme",
        ),
        ("run_dir", "checkpoint", "source", "threshold", "to", "pictures"),
        has_ranks=True,
    ),
    "convert": Command("convert", ("data.root=DIR to=coco|yolo|labelme output=OUT",), ("to", "output")),
    "export": Command("export", ("checkpoint=CKPT output=MODEL.onnx",), ("checkpoint", "output")),
    "doctor": Command(
        "doctor", ("[trainer.devices=4] [output=FILE.json] [--only CHECK,...]",), ("run_dir", "output"), has_ranks=True
    ),
}


def request_for(command: str, overrides: Sequence[str], config_dir: str | Path | None = None) -> Request:
    """Compose, and refuse another command's settings, which would otherwise be ignored in silence."""
    request = compose(overrides, config_dir)
    for key in request.typed_keys:
        owners = [name for name, other in COMMANDS.items() if key in other.own_keys]
        if owners and command not in owners:
            raise UserError(
                f"{key} is a setting of {' and '.join(owners)}, not of {command}, which takes "
                f"{', '.join(COMMANDS[command].own_keys)}."
            )
    return request
