"""The libraries that run an ONNX file."""

import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from detfit.errors import UserError, first_line

_ERRORS_ONLY = 3  # onnxruntime warns of every input that has a default


class Engine(Protocol):
    about: dict[str, Any]  # the file's metadata
    inputs: dict[str, list[int | None]]  # shapes, with None for any length
    optional_inputs: list[str]
    outputs: list[str]

    def run(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]: ...


class OnnxRuntime:
    def __init__(self, file: Path, providers: Sequence[Any] = ("CPUExecutionProvider",), threads: int = 0) -> None:
        try:
            import onnxruntime
        except ImportError as error:
            raise UserError("An ONNX file needs onnxruntime: pip install onnxruntime") from error
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = _ERRORS_ONLY, threads
        try:
            self._session = onnxruntime.InferenceSession(file, options, providers)
        except Exception as error:  # it has a class for each cause
            raise _unreadable(file, error) from error
        self.about = _about(self._session.get_modelmeta().custom_metadata_map, file)
        self.inputs = {
            item.name: [side if isinstance(side, int) else None for side in item.shape]
            for item in self._session.get_inputs()
        }
        self.optional_inputs = [item.name for item in self._session.get_overridable_initializers()]
        self.outputs = [item.name for item in self._session.get_outputs()]

    def run(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        return self._session.run(None, inputs)


class OpenVino:
    """It takes an input that has a default for a constant."""

    def __init__(self, file: Path, device: str = "CPU", threads: int = 0) -> None:
        # Or the import reports itself to Intel. OpenVINO does without the module.
        sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
        try:
            import openvino
        except ImportError as error:
            raise UserError("This engine needs OpenVINO: pip install openvino") from error
        core = openvino.Core()
        try:
            model = core.read_model(file)
        except RuntimeError as error:
            raise _unreadable(file, error) from error
        stored = model.get_rt_info(["framework"]).astype(dict) if model.has_rt_info(["framework"]) else {}
        self.about = _about({name: value.astype(str) for name, value in stored.items()}, file)
        self.inputs = {
            item.any_name: [side.get_length() if side.is_static else None for side in item.partial_shape]
            for item in model.inputs
        }
        self.optional_inputs: list[str] = []
        self.outputs = [item.any_name for item in model.outputs]
        # By default, some devices would also do the geometry in 16 bits.
        settings = {"INFERENCE_PRECISION_HINT": "f32"} | ({"INFERENCE_NUM_THREADS": str(threads)} if threads else {})
        self._compiled = core.compile_model(model, device, settings)

    def run(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        return list(self._compiled(inputs).to_tuple())


def _about(metadata: Mapping[str, str], file: Path) -> dict[str, Any]:
    about = {}
    for name, text in metadata.items():
        with suppress(ValueError):  # another tool's entry
            about[name] = json.loads(text)
    if not {"classes", "category_ids", "threshold"} <= about.keys():
        raise UserError(f"{file} lacks detfit's metadata. Give a file that `detfit export` wrote.")
    return about


def _unreadable(file: Path, error: Exception) -> UserError:
    return UserError(f"Cannot open {file}: {first_line(error)} Give an ONNX file that `detfit export` wrote.")
