"""Counting what keeps a GPU idle: the operations that the host has to launch, and the times it waits for a value."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_READING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = ("aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_")


class OperationCounter(TorchDispatchMode):
    """Counts on any device, except that a CPU has no copies to wait for."""

    def __init__(self) -> None:
        super().__init__()
        self.operations = self.host_reads = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        self.operations += 1
        self.host_reads += _waits(operation, args, kwargs or {}, result)
        return result


def _waits(operation: Any, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
    name = operation.name().partition(".")[0]
    if name in _INDEXING:
        return any(isinstance(index, Tensor) and index.dtype == torch.bool for index in args[1])
    if name == "aten::_to_copy":  # a blocking copy waits for the device in either direction
        return args[0].device != result.device and not kwargs.get("non_blocking")
    if name == "aten::copy_":
        return args[0].device != args[1].device and not any(args[2:])
    return name == "torchvision::nms" or bool(_READING_TAGS.intersection(operation.tags))
