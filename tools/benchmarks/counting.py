"""What a step asks of a GPU, counted without one: operations, bytes moved and host reads."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torchvision.ops.boxes
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

from benchmarks import medium
from benchmarks.measuring import Options
from detfit.config.compose import compose
from detfit.models import precision
from detfit.models.build import ModelSpec, build_detector
from detfit.models.profiling import OperationCounter
from detfit.models.synthetic import synthetic_batch
from detfit.patching import replaced
from detfit.structures.geometry import Resize
from detfit.training.optim.freezing import freeze

_LAYERS = {"convolution", "convolution_backward", "mm", "addmm"}
_LOOK_UPS = {"embedding", "gather", "index", "index_select"}
_NEED_NCHW = {"native_group_norm", "native_group_norm_backward", "roi_align"}
_MOST_PREDICTED_CHANNELS = 16


def medium_step(options: Options) -> Iterator[str]:
    """Operations, bytes moved and host reads in the forward and backward passes of a `medium` step, in bf16."""
    networks = {
        "COCO R-CNN": (medium.settings(options.scratch), medium.stock_model, Resize("shortest", medium.IMAGE_SIZE)),
        "ConvNeXt": (medium.CONVNEXT_SETTINGS, medium.stock_convnext, Resize("longest", medium.PRESET.windows[0])),
    }
    for name, (settings, stock, resize) in networks.items():
        yield from (f"{name}, {line}" for line in _compared(settings, stock(), resize, options.accelerator))


def _compared(settings: Sequence[str], theirs: nn.Module, resize: Resize, device: str) -> Iterator[str]:
    config, images = compose(settings).config, medium.PRESET.batch_size
    ours = build_detector(config, ModelSpec(["a"], [1], 100)).to(device).train()
    freeze(ours, config.backbone)
    theirs.to(device).train()
    batch = synthetic_batch([medium.OBJECTS_PER_IMAGE] * images, resize, 1, masks=True).to(device)
    targets = [{"boxes": own.boxes, "labels": own.labels + 1, "masks": own.masks} for own in batch.targets]

    def in_passes(size: int) -> list[Callable[[], dict[str, Tensor]]]:
        return [partial(ours.losses, part) for part in batch.parts(size)]

    sides = {
        "torchvision": ([partial(theirs, list(batch.images / 255), targets)], ()),
        f"detfit, with the kernels and the passes of {config.pass_size} of exact": (in_passes(config.pass_size), ()),
        "detfit": (in_passes(images), (device,)),
    }
    for name, (passes, gpu_types) in sides.items():
        with replaced(precision, GPU_TYPES=gpu_types):
            count = counted(passes, device)
        ours.zero_grad()
        traffic = f"{count.operations} operations, {count.bytes / 1e9:.1f} GB, {count.host_reads} host reads"
        yield f"{name}: {traffic}, {count.flops / 1e12:.1f} TFLOP"


class TrafficCounter(OperationCounter):
    """Also arithmetic, and the bytes of each operation's inputs, outputs and copies inside CUDA's kernels."""

    bytes = flops = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(operation, types, args, kwargs)
        name, inputs, outputs = operation.overloadpacket.__name__, _tensors((args, kwargs)), _tensors(result)
        if _is_view(operation) or "empty" in name:
            return result
        if formula := flop_registry.get(operation.overloadpacket):
            self.flops += formula(*args, **(kwargs or {}), out_val=result)
        if name.startswith("new_") or name.endswith("_like"):
            inputs = []
        elif name in _LOOK_UPS:
            inputs = outputs
        maps = [tensor for tensor in inputs if tensor.ndim == 4]
        if name in _NEED_NCHW:
            converted = [tensor for tensor in maps if not tensor.is_contiguous()]
        elif name.startswith("convolution"):  # tensor cores take NHWC
            converted = [tensor for tensor in maps if not tensor.is_contiguous(memory_format=torch.channels_last)]
        else:
            converted = []
        self.operations += len(converted)
        self.bytes += sum(map(_bytes, [*inputs, *outputs])) + 2 * sum(map(_bytes, converted))
        return result


def counted(passes: list[Callable[[], dict[str, Tensor]]], device: str) -> TrafficCounter:
    torch.manual_seed(0)
    with ExitStack() as modes:
        if device == "cpu":
            modes.enter_context(as_on_cuda())
        count = modes.enter_context(TrafficCounter())
        for forward in passes:
            with torch.autocast(device, torch.bfloat16):
                terms = forward()
            sum(terms.values()).sum().backward()
    return count


@contextmanager
def as_on_cuda() -> Iterator[None]:
    """A CPU takes CUDA's types, layouts and branches in here, and leaves out the layers' arithmetic."""
    boxes = torchvision.ops.boxes
    with replaced(boxes, _batched_nms_vanilla=boxes._batched_nms_coordinate_trick), _CudaAutocast(), _WithoutLayers():
        yield


class _CudaAutocast(TorchFunctionMode):
    """The layers that CUDA's autocast runs in float32, and the CPU's does not (ATen/autocast_mode.h)."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (F.group_norm, F.layer_norm, F.interpolate) and torch.is_autocast_enabled("cpu"):
            args = (args[0].float(), *args[1:])
        return function(*args, **(kwargs or {}))


class _WithoutLayers(TorchDispatchMode):
    """A layer's output, and all that is made from it, gets the shape and strides that CUDA gives it, and no values.

    Its memory is never touched. Scores and box deltas are random, so that all geometry works on real numbers.
    """

    def __init__(self) -> None:
        super().__init__()
        self._blank: weakref.WeakSet[Any] = weakref.WeakSet()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, is_layer = kwargs or {}, operation.overloadpacket.__name__ in _LAYERS
        reads_blank = any(tensor.untyped_storage() in self._blank for tensor in _tensors((args, kwargs)))
        if _is_view(operation) or not (is_layer or reads_blank) or operation.overloadpacket.__name__.startswith("new_"):
            return operation(*args, **kwargs)
        if operation._schema.is_mutable:
            result = args[0]
        else:
            args, kwargs = tree_map_only(Tensor, partial(_like, "meta"), (args, kwargs))
            kwargs.pop("device", None)
            result = tree_map_only(Tensor, partial(_like, "cpu"), operation(*args, **kwargs))
        if is_layer and isinstance(result, Tensor) and result.shape[1] <= _MOST_PREDICTED_CHANNELS:
            return result.copy_(0.1 * torch.randn(result.shape))
        self._blank.update(tensor.untyped_storage() for tensor in _tensors(result))
        return result


def _like(device: str, tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _is_view(operation: Any) -> bool:
    return operation.is_view or torch.Tag.inplace_view in operation.tags or "_unsafe_view" in operation.name()


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _bytes(tensor: Tensor) -> int:
    return min(tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes())  # it may be expanded
