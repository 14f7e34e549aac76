"""A detector as one ONNX graph, from an image of any size to detections in that image's pixels."""

import io
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detfit.models.rcnn.geometry import clip
from detfit.models.synthetic import synthetic_batch
from detfit.structures.geometry import LONG_SIDE_CAP, Resize

_OPSET = 18  # the first whose Resize can antialias
_LOW_THRESHOLD = 0.002
_TOLERANCES = (0.5, 2e-3, 0, 0.02)  # boxes in pixels, scores, labels, mask probabilities
_LEAST_AGREEING_SHARE = 0.9  # near a tie, the two runtimes' rounding can make NMS keep different boxes


def to_onnx(
    model: Any,
    resize: Resize,
    masks: bool,
    threshold: float,
    bands: Sequence[int] | None = None,
    pixel_range: tuple[float, float] | None = None,
) -> onnx.ModelProto:
    """Export, and raise `ValueError` unless onnxruntime then agrees with PyTorch.

    `model` has `predict_traced` and `score_threshold`. The tracing exporter is used because it follows shapes that
    depend on the data. The threshold is an input until the checks are done, so that they can force many detections
    and none. With `bands` or `pixel_range`, the graph takes a file's own values and scales them as training did.
    """
    whole, file = _WholeImage(model, resize, _Scaling(bands, pixel_range)).eval(), io.BytesIO()
    outputs = ["boxes", "scores", "labels", "masks"] if masks else ["boxes", "scores", "labels"]
    sides = {0: "height", 1: "width"} | ({2: "bands"} if bands or pixel_range else {})
    axes = {"image": sides} | {name: {0: "detections"} for name in outputs}
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # about constants in the trace, which the checks are there to catch
        inputs = (whole.scaling.undone(_image(200, 260)), torch.tensor(_LOW_THRESHOLD))
        torch.onnx.export(
            whole,
            inputs,
            cast(Any, file),
            input_names=["image", "least_score"],
            output_names=outputs,
            dynamic_axes=axes,
            opset_version=_OPSET,
            dynamo=False,
        )
        _verify(file.getvalue(), whole)
    graph = onnx.load_from_string(file.getvalue())
    del graph.graph.input[1]
    graph.graph.initializer.append(onnx.numpy_helper.from_array(np.array(threshold, np.float32), "least_score"))
    return graph


def _verify(graph: bytes, whole: "_WholeImage") -> None:
    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    for size, threshold in (((151, 333), _LOW_THRESHOLD), ((410, 290), _LOW_THRESHOLD), ((96, 96), 1.0)):
        image, least = whole.scaling.undone(_image(*size)), torch.tensor(threshold)
        expected = whole(image, least)
        outputs = session.run(None, {"image": image.numpy(), "least_score": least.numpy()})
        found = [torch.from_numpy(array) for array in outputs]
        if not _agree(found, expected):
            raise ValueError(f"onnxruntime and PyTorch give different detections for an image of {size[1]}x{size[0]}")


def _agree(found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    if not len(expected[0]) or not len(found[0]):
        return [tensor.shape for tensor in found] == [tensor.shape for tensor in expected]
    nearest = (torch.cdist(expected[0], found[0]) + 1000 * (expected[2][:, None] != found[2])).argmin(dim=1)
    close = [
        (own[nearest] - other).abs().reshape(len(other), -1).amax(dim=1) <= tolerance
        for own, other, tolerance in zip(found, expected, _TOLERANCES, strict=False)
    ]
    return torch.stack(close).all(dim=0).float().mean().item() >= _LEAST_AGREEING_SHARE


def _image(height: int, width: int) -> Tensor:
    shapes = synthetic_batch([3], Resize("stretch", 256), class_count=3, masks=False).images
    return F.interpolate(shapes, (height, width))[0].permute(1, 2, 0).contiguous()


class _Scaling(NamedTuple):
    """`Scaling.picture`, in tensors."""

    bands: Sequence[int] | None
    pixel_range: tuple[float, float] | None

    def __call__(self, image: Tensor) -> Tensor:
        if self.bands or self.pixel_range:
            bands, count = self.bands or (0, 1, 2), torch._shape_as_tensor(image)[2]
            chosen = torch.tensor([bands[min(place, len(bands) - 1)] for place in range(3)])
            is_colour = count > (1 if self.bands else 2)
            image = image.index_select(2, chosen * is_colour.long() if max(bands) < 3 else chosen)
        if self.pixel_range:
            low, high = self.pixel_range
            image = ((image.masked_fill(image.isnan(), low).clamp(low, high) - low) * (255 / (high - low))).round()
        return image

    def undone(self, picture: Tensor) -> Tensor:
        """An input that gives about this picture."""
        image = picture[..., torch.arange(max(2, *self.bands or (0,)) + 1) % 3]
        if self.pixel_range:
            low, high = self.pixel_range
            return low + image.float() * ((high - low) / 255)
        return image


class _WholeImage(nn.Module):
    def __init__(self, model: Any, resize: Resize, scaling: _Scaling) -> None:
        super().__init__()
        self.model, self.resize, self.scaling = model, resize, scaling

    def forward(self, image: Tensor, least_score: Tensor) -> tuple[Tensor, ...]:
        image = self.scaling(image)
        original = torch._shape_as_tensor(image)[:2].double()
        size = self._resized(original)
        pixels = _Shrink.apply(image.permute(2, 0, 1)[None].float(), torch.cat([torch.tensor([1, 3]), size.long()]))
        self.model.score_threshold = least_score
        found = self.model.predict_traced(pixels, size.float())
        scale = (original / size).float()
        boxes = clip(found.boxes * torch.stack([scale[1], scale[0], scale[1], scale[0]]), original.float())
        return tuple(tensor for tensor in (boxes, found.scores, found.labels, found.masks) if tensor is not None)

    def _resized(self, original: Tensor) -> Tensor:
        """`View.size`, in tensors."""
        side = torch.tensor(self.resize.size, dtype=torch.float64)
        factor = side / original.max()
        if self.resize.rule == "shortest":
            factor = torch.minimum(side / original.min(), factor * LONG_SIDE_CAP)
        whole = side.expand(2) if self.resize.rule == "stretch" else original * factor
        if self.resize.tile:
            whole = torch.where(original.max() <= self.resize.tile, original * side / self.resize.tile, whole)
        return whole.round().clamp(min=1)


class _Shrink(torch.autograd.Function):
    """Antialiased bilinear resizing, which ONNX has and the exporter does not know."""

    @staticmethod
    def forward(ctx: Any, pixels: Tensor, shape: Tensor) -> Tensor:
        return F.interpolate(pixels, shape[2:].tolist(), mode="bilinear", antialias=True)

    @staticmethod
    def symbolic(graph: Any, pixels: Any, shape: Any) -> Any:
        absent = graph.op("prim::Constant")
        absent.setType(torch._C.OptionalType.ofTensor())
        resized = graph.op("Resize", pixels, absent, absent, shape, mode_s="linear", antialias_i=1, exclude_outside_i=1)
        return resized.setType(pixels.type().with_sizes([1, 3, None, None]))
