"""A detector as an ONNX graph, in one of two forms. docs/using-a-model.md lists their inputs and outputs."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from onnxscript import ir, opset18
from torch import Tensor, nn
from torch.export import Dim
from torch.nn import functional as F

from detfit.garbage import collector_paused
from detfit.images.scaling import Scaling
from detfit.models.detector import Detector, Limits, as_float32
from detfit.structures.geometry import LONG_SIDE_CAP, Resize, Size

_LEAST_SCORE, _MAX_DETECTIONS = "least_score", "max_detections"
_EXAMPLE_SIZE = (509, 637)  # large, since the exporter would take a feature map's side of 1 for a constant
_OPSET = 18  # the first whose Resize can antialias
_MOST_TOP_K_IN_TENSORRT = 3840


class Form(NamedTuple):
    batch: int | Literal["any"] | None = None  # of resized images; None: one image of any size, as its file stores it
    canvas: Size | None = None  # with a `batch`, for fixed shapes
    fp16: bool = False


def trace(model: Detector, resize: Resize, scaling: Scaling, form: Form, most: int, masks: bool) -> ir.Model:
    """Unless its shapes are fixed, `most` is only the default of the graph's input `max_detections`."""
    if form.fp16:
        _halve_layers(model)
    limits = {_LEAST_SCORE: torch.tensor(0.5)} | ({} if form.canvas else {_MAX_DETECTIONS: torch.tensor(most)})
    outputs = ["boxes", "scores", "labels", "masks"] if masks else ["boxes", "scores", "labels"]
    if form.batch is None:
        image = torch.from_numpy(scaling.values_for(np.zeros((200, 260, 3), np.uint8)))
        inputs = {"image": image, "resized": torch.zeros(1, 3, *_EXAMPLE_SIZE)}
        axes = {0: "height", 1: "width"} | ({2: "bands"} if any(scaling) else {})
        free = {"image": axes, "resized": {2: "resized_height", 3: "resized_width"}}
        traced = _exported(_OneImage(model, resize, scaling), inputs | limits, free, [*outputs, "shrunk"])
        ir.convenience.replace_all_uses_with(traced.graph.inputs.pop(1), traced.graph.outputs.pop())
        traced.graph.sort()
        leading = ["detections"]
    else:
        count, size = 2 if form.batch == "any" else form.batch, form.canvas or _EXAMPLE_SIZE
        inputs = {"images": torch.zeros(count, *size, 3, dtype=torch.uint8), "sizes": torch.tensor([size] * count)}
        batch = {0: "batch"} if form.batch == "any" else {}
        free = {"images": batch | ({} if form.canvas else {1: "height", 2: "width"}), "sizes": batch}
        traced = _exported(_Batch(model, most if form.canvas else None), inputs | limits, free, outputs)
        leading = ["batch", "detections"]
    for output in traced.graph.outputs:
        _name_axes(output, dict(enumerate(leading)))
    _give_defaults(traced.graph, limits)
    return traced


def serialized(model: ir.Model, least_score: float) -> bytes:
    """The score threshold is chosen last, so that a check can force many detections and none."""
    if _LEAST_SCORE in model.graph.initializers:
        value = ir.tensor(np.array(least_score, np.float32), name=_LEAST_SCORE)
        model.graph.initializers[_LEAST_SCORE].const_value = value
    return ir.to_proto(model).SerializeToString()


def _give_defaults(graph: ir.Graph, limits: dict[str, Tensor]) -> None:
    """An input that is an initializer too can be left out. The score threshold stays no input at all."""
    for item in [item for item in graph.inputs if item.name in limits]:
        if item.name == _LEAST_SCORE or not item.uses():
            graph.inputs.remove(item)
        if item.uses():
            item.const_value = ir.tensor(limits[str(item.name)].numpy(), name=item.name)
            graph.register_initializer(item)


def _name_axes(value: ir.Value, names: dict[int, str]) -> None:
    """Those of any length, in place of the exporter's symbols."""
    sides = enumerate(value.shape or ())
    value.shape = ir.Shape([side if isinstance(side, int) else names.get(axis) for axis, side in sides])


def refused_by_tensorrt(model: ir.Model) -> list[str]:
    """What its documentation rules out, among the operators that detectors have."""
    found = set()
    for node in model.graph:
        if node.op_type == "Resize" and node.attributes.get_int("antialias"):
            found.add("an antialiased Resize")
        if node.op_type == "TopK" and node.inputs[1] is not None:
            count = ir.convenience.get_const_tensor(node.inputs[1])
            if count is None or count.numpy().item() > _MOST_TOP_K_IN_TENSORRT:
                found.add(f"a TopK of more than {_MOST_TOP_K_IN_TENSORRT}")
    return sorted(found)


def _halve_layers(model: Detector) -> None:
    """Put the network's layers in float16. The geometry between them stays float32, as under autocast."""
    for layers in model.layers_to_compile():
        for layer in layers:
            layer.half().register_forward_pre_hook(lambda _, inputs: _as_half(inputs))
            layer.register_forward_hook(lambda _, __, output: as_float32(output))


def _as_half(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.half() if value.is_floating_point() else value
    return type(value)(map(_as_half, value)) if isinstance(value, list | tuple) else value


def _exported(
    module: nn.Module, inputs: dict[str, Tensor], free: dict[str, dict[int, str]], outputs: list[str]
) -> ir.Model:
    """`free` names the inputs' axes of any length."""
    shapes = [dict.fromkeys(free.get(name, ()), Dim.DYNAMIC) for name in inputs]
    with _quiet(), collector_paused(), torch.no_grad():
        traced = torch.export.export(
            module.eval().to(memory_format=torch.contiguous_format),
            tuple(inputs.values()),
            dynamic_shapes=shapes,
            strict=False,
        )
        program = torch.onnx.export(
            traced,
            input_names=list(inputs),
            output_names=outputs,
            opset_version=_OPSET,
            custom_translation_table={torch.ops.detfit.survivors.default: _survivors},
            verbose=False,
        )
    assert program is not None
    for item in program.model.graph.inputs:
        _name_axes(item, free.get(str(item.name), {}))
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.graph.metadata_props.clear()
    return program.model


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter's notes are about its own workings. What matters is checked by running the graph."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _survivors(boxes: Any, scores: Any, least_score: Any, threshold: float) -> Any:
    op: Any = opset18  # its annotations are for scripts, and not for tracing
    most, overlap = op.Constant(value_ints=[2**31 - 1]), op.Constant(value_floats=[threshold])
    chosen = op.NonMaxSuppression(boxes, op.Unsqueeze(scores, [1]), most, overlap, op.Reshape(least_score, [1]))
    ones = op.Expand(op.Constant(value_float=1.0), op.Shape(chosen, end=1))
    flags = op.ScatterND(op.ConstantOfShape(op.Shape(scores)), op.Gather(chosen, [0, 2], axis=1), ones)
    return op.Cast(flags, to=ir.DataType.BOOL)


def _detect(model: Detector, images: Tensor, sizes: Tensor, least_score: Tensor, most: Tensor | int) -> list[Tensor]:
    """(B, K, ...) boxes, scores, labels and perhaps masks, for (B, 3, H, W) images."""
    multiple = model.pad_multiple
    below, right = ((side + multiple - 1) // multiple * multiple - side for side in images.shape[2:])
    count: Any = most.item() if isinstance(most, Tensor) else most
    torch._check(count >= 1)
    limits = Limits(least_score, count, fixed_shapes=not isinstance(most, Tensor))
    found = model.predict_traced(F.pad(images, (0, right, 0, below)).contiguous(), sizes, limits)
    return [tensor for tensor in (found.boxes, found.scores, found.labels, found.masks) if tensor is not None]


def as_picture(image: Tensor, scaling: Scaling) -> Tensor:
    """`Scaling.picture`, in tensors."""
    image, (bands, pixel_range) = image.float(), scaling
    if bands or pixel_range:
        own = bands or (0, 1, 2)
        chosen = torch.tensor([own[min(place, len(own) - 1)] for place in range(3)])
        if max(own) < 3:
            is_colour = torch.scalar_tensor(image.shape[2]) > (1 if bands else 2)
            chosen = torch.where(is_colour, chosen, 0)
        image = image.index_select(2, chosen)
    if pixel_range:
        low, high = pixel_range
        image = ((image.masked_fill(image.isnan(), low).clamp(low, high) - low) * (255 / (high - low))).round()
    return image


class _Batch(nn.Module):
    def __init__(self, model: Detector, fixed_detections: int | None) -> None:
        super().__init__()
        self.model, self.fixed_detections = model, fixed_detections

    def forward(self, images: Tensor, sizes: Tensor, least_score: Tensor, most: Any = None) -> list[Tensor]:
        pixels = images.float().permute(0, 3, 1, 2)
        return _detect(self.model, pixels, sizes, least_score, self.fixed_detections or most)


class _OneImage(nn.Module):
    """The exporter cannot trace a network on a size that the graph computes. So the network is traced on an input,
    `resized`, and the resized image is an output. The two are joined afterwards.
    """

    def __init__(self, model: Detector, resize: Resize, scaling: Scaling) -> None:
        super().__init__()
        self.model, self.resize, self.scaling = model, resize, scaling

    def forward(self, image: Tensor, resized: Tensor, least_score: Tensor, most: Tensor) -> list[Tensor]:
        original = torch.stack([torch.scalar_tensor(side, dtype=torch.float64) for side in image.shape[:2]])
        size = self._size(original)
        pixels = as_picture(image, self.scaling).permute(2, 0, 1)[None]
        shrunk = torch.onnx.ops.symbolic(
            "Resize",
            (pixels, None, None, torch.cat([torch.tensor([1, 3]), size.long()])),
            {"mode": "linear", "antialias": int(self.resize.antialias), "exclude_outside": 1},
            dtype=torch.float32,
            shape=resized.shape,
            version=_OPSET,
        )
        boxes, scores, *others = (own[0] for own in _detect(self.model, resized, size.long()[None], least_score, most))
        scale = (original / size).float()
        boxes = boxes * torch.stack([scale[1], scale[0], scale[1], scale[0]])
        real = torch.nonzero(scores > 0)[:, 0]
        return [*(own.index_select(0, real) for own in (boxes, scores, *others)), shrunk.round()]

    def _size(self, original: Tensor) -> Tensor:
        """`Resize.of_view`, in tensors."""
        side = torch.tensor(self.resize.size, dtype=torch.float64)
        factor = side / original.max()
        if self.resize.rule == "shortest":
            factor = torch.minimum(side / original.min(), factor * LONG_SIDE_CAP)
        whole = side.expand(2) if self.resize.rule == "stretch" else original * factor
        if self.resize.tile:
            whole = torch.where(original.max() <= self.resize.tile, original * side / self.resize.tile, whole)
        return whole.round().clamp(min=1)
