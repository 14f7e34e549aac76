"""From an image to a model's prediction, for a checkpoint and an ONNX file alike.

It needs only NumPy and Pillow, and for an ONNX file onnxruntime or OpenVINO. `runner/` packages it without torch.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from detfit.runtime.engines import OnnxRuntime, OpenVino
from detfit.runtime.onnx_runner import OnnxRunner
from detfit.runtime.predictor import Predictor

__all__ = ["load"]


def load(
    path: str | Path,
    engine: Literal["onnxruntime", "openvino"] = "onnxruntime",
    *,
    providers: Sequence[Any] = ("CPUExecutionProvider",),
    device: str = "CPU",
    threads: int = 0,
) -> Predictor:
    """Open an exported ONNX file, without torch.

    Args:
        providers: For onnxruntime, as in its `InferenceSession`.
        device: For OpenVINO.
        threads: On a CPU; 0 leaves it to the engine.
    """
    if engine == "openvino":
        return Predictor(OnnxRunner(OpenVino(Path(path), device, threads)))
    if engine == "onnxruntime":
        return Predictor(OnnxRunner(OnnxRuntime(Path(path), providers, threads)))
    raise ValueError(f"engine is 'onnxruntime' or 'openvino', not {engine!r}.")
