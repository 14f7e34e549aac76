"""`detfit export`: an ONNX graph that has been checked against PyTorch, or a small file of weights."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from detfit.config.compose import Request
from detfit.errors import UserError, first_line
from detfit.images.scaling import Scaling
from detfit.inference.stored import StoredModel, checkpoint_path, open_model
from detfit.messages import logger
from detfit.models.build import resize_for
from detfit.runs.checkpoints import read_checkpoint
from detfit.runs.exports import weights_file
from detfit.runs.outputs import new_file, require_new_file


def run(request: Request, location: str, output: Path) -> None:
    require_new_file(output)
    if output.suffix == ".onnx":
        content = _onnx(open_model(request, "export", location))
    else:
        content = weights_file(read_checkpoint(checkpoint_path(location)))
    with new_file(output) as file:
        file.write(content)
    logger.info(f"Wrote {output} ({len(content) / 2**20:.0f} MB).")


def _onnx(stored: StoredModel) -> bytes:
    try:
        from detfit.models.onnx_graph import to_onnx
    except ImportError as error:
        raise UserError('ONNX export needs an extra. In detfit\'s checkout: pip install ".[onnx]"') from error
    model: Any = stored.build()
    remedy = "Export the weights with output=MODEL.safetensors, and run them with detfit.load."
    if not getattr(model, "traceable", False):
        raise UserError(f"Only the R-CNNs and DETR can be exported to ONNX, and this model is neither. {remedy}")
    resize = resize_for(stored.config, stored.spec, model.pad_multiple)
    scaling = Scaling.of(stored.config.data)
    try:
        graph = to_onnx(model, resize, stored.config.model.masks, model.score_threshold, *scaling)
    except Exception as error:  # the exporter and the runtime each have errors of their own
        raise UserError(f"This model cannot be exported to ONNX: {first_line(error)}\n{remedy}") from error
    logger.info("onnxruntime agrees with PyTorch at two image sizes, and with no detections.")
    about: dict[str, Any] = {
        "classes": stored.spec.classes,
        "category_ids": stored.spec.category_ids,
        "threshold": stored.threshold,
        "run": asdict(stored.run) if stored.run else None,
    }
    about |= {name: value for name, value in scaling._asdict().items() if value}
    if (tiles := stored.config.tiles).size:
        about["tiles"] = {"size": tiles.size, "overlap": tiles.overlap, "whole_image": tiles.whole_image > 0}
    for name, value in about.items():
        graph.metadata_props.add(key=name, value=json.dumps(value))
    return graph.SerializeToString()
