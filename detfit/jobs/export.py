"""`detfit export`: an ONNX graph that has been checked against PyTorch, or a small file of weights."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from detfit.config.compose import Request
from detfit.errors import UserError, first_line
from detfit.inference.stored import StoredModel, checkpoint_path, is_onnx, open_model
from detfit.messages import listing, logger
from detfit.models.build import resize_for
from detfit.runs.checkpoints import read_checkpoint
from detfit.runs.exports import recipe_only, weights_file
from detfit.runs.outputs import new_file, require_new_file
from detfit.runtime.runner import Cap, rising_caps
from detfit.structures.geometry import Resize, Size

_REMEDY = "Export the weights with output=MODEL.safetensors, and run them with detfit.load."


def run(
    request: Request, location: str, output: Path, batch: int | Literal["any"] | None, fixed: bool | Size, fp16: bool
) -> None:
    require_new_file(output)
    if is_onnx(location):
        raise UserError(f"{location} is an export already. Give a run folder, a checkpoint or exported weights.")
    if output.suffix == ".onnx":
        content = _onnx(open_model(request, "export", location), batch, fixed, fp16)
    else:
        content = weights_file(read_checkpoint(checkpoint_path(location)))
    with new_file(output) as file:
        file.write(content)
    logger.info(f"Wrote {output} ({len(content) / 2**20:.0f} MB).")


def _onnx(stored: StoredModel, batch: int | Literal["any"] | None, fixed: bool | Size, fp16: bool) -> bytes:
    try:
        from detfit.models import onnx_graph
        from detfit.models.onnx_check import require_agreement
    except ImportError as error:
        raise UserError('ONNX export needs an extra. In detfit\'s checkout: pip install ".[onnx]"') from error
    card = stored.card
    most, room = (
        card.max_detections or stored.spec.max_detections,
        max(card.max_detections or 0, stored.spec.max_detections),
    )
    model = stored.build(room)
    if not model.traceable:
        raise UserError(f"This model cannot be exported to ONNX. The R-CNNs, DETR and the segmenters can. {_REMEDY}")
    resize = resize_for(stored.config, stored.spec, model.pad_multiple)
    form = onnx_graph.Form(batch or (1 if fixed else None), _canvas(resize, fixed) if fixed else None, fp16)
    threshold = getattr(model, "score_threshold", 0.0)
    logger.info("Tracing the model, which takes a minute or two.")
    try:
        graph = onnx_graph.trace(stored.build(room), resize, card.scaling, form, most, card.masks)
        require_agreement(graph, model, resize, card.scaling, form)
    except Exception as error:  # the exporter and the runtime each have errors of their own
        raise UserError(f"This model cannot be exported to ONNX: {first_line(error)}\n{_REMEDY}") from error
    logger.info("onnxruntime agrees with PyTorch at two image sizes, and with no detections.")
    if fixed and (refused := onnx_graph.refused_by_tensorrt(graph)):
        logger.warning(f"TensorRT will refuse this graph, which has {listing(refused)}.")
    caps = [Cap(most, model.capacity(room))] if fixed else rising_caps(room, model.capacity)
    about = card.as_metadata() | {"resize": asdict(resize), "caps": caps} | _origin(stored)
    graph.metadata_props.update({name: json.dumps(value) for name, value in about.items()})
    return onnx_graph.serialized(graph, threshold)


def _canvas(resize: Resize, fixed: bool | Size) -> Size:
    """What holds every view of an image of the size `fixed`, or of any size."""
    if isinstance(fixed, bool):
        return resize.padded([resize.whole.resized(shape) for shape in ((1, 1), (1, 100), (100, 1))])
    tile = resize.tile or max(fixed)
    return resize.padded([resize.of_view(fixed), resize.of_view((min(fixed[0], tile), min(fixed[1], tile)))])


def _origin(stored: StoredModel) -> dict[str, Any]:
    """With what `eval` needs to read a dataset as the run did, and to leave out the images that it trained on."""
    data = recipe_only(stored.config.plain())["data"]
    locates_dataset = stored.locates_dataset and data == stored.training_data
    training = {"data": data, "locates_dataset": locates_dataset, "dataset": stored.fingerprint}
    return {"run": asdict(stored.run) if stored.run else None, "training": training | {"trained_on": stored.trained_on}}
