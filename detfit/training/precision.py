"""Mixed precision, and the settings that make `exact` runs repeatable.

Lightning's precision plugin is not used. It would run the backward pass and the optimiser under autocast as well, and
its `GradScaler` reads from the GPU by itself and cannot take the float64 sums of `exact`.
"""

import os
import re
from pathlib import Path

import torch

from detfit.config.schema import Config
from detfit.training.job import RunState

_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_STEPS_BEFORE_GROWTH = 2000


def resolve_precision(config: Config, on_gpu: bool) -> str:
    if config.trainer.precision != "auto":
        return config.trainer.precision
    return "bf16-mixed" if not config.exact and _has_bf16(on_gpu) else "32-true"


def autocast(precision: str, device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, _DTYPES.get(precision), enabled=precision in _DTYPES)


def adjust_loss_scale(state: RunState, overflowed: bool) -> None:
    """`GradScaler`'s rule: halve on an overflow, double after a long time without one."""
    state.steps_at_loss_scale += 1
    if overflowed or state.steps_at_loss_scale == _STEPS_BEFORE_GROWTH:
        state.loss_scale *= 0.5 if overflowed else 2.0
        state.steps_at_loss_scale = 0


def limit_kernel_caches() -> None:
    """oneDNN keeps 1,024 compiled CPU kernels. Detection's varying shapes fill that slowly, which looks like a leak."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "128")


def configure_kernels(exact: bool) -> None:
    if exact:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = False
        torch.set_num_threads(1)  # the way a sum is divided among threads changes its rounding


def _has_bf16(on_gpu: bool) -> bool:
    if on_gpu:
        return torch.cuda.get_device_capability()[0] >= 8
    cpu = Path("/proc/cpuinfo")
    return cpu.exists() and re.search(r"\b(avx512|amx)_bf16\b", cpu.read_text()) is not None
