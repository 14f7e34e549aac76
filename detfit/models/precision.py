"""Mixed precision, and the settings that make `exact` runs repeatable.

Lightning's precision plugin is not used. It would run the backward pass and the optimiser under autocast as well, and
its `GradScaler` reads from the GPU by itself and cannot take the float64 sums of `exact`.
"""

import os

import torch
from torch import Tensor

from detfit.config.schema import Config
from detfit.errors import UserError
from detfit.messages import listing

GPU_TYPES = ("cuda",)  # tests and the benchmark add the CPU
_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


def resolve_precision(config: Config, on_gpu: bool) -> str:
    if config.trainer.precision != "auto":
        return config.trainer.precision
    return "32-true" if config.exact else fastest_precision(on_gpu)


def fastest_precision(on_gpu: bool) -> str:
    """Tensor cores came with compute capability 7 (V100, T4), and bf16 with 8 (A100)."""
    if on_gpu:
        major, _ = torch.cuda.get_device_capability()
        if major >= 8:
            return "bf16-mixed"
        return "16-mixed" if major == 7 else "32-true"
    has_bf16 = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
    return "bf16-mixed" if has_bf16 else "32-true"


def takes_gpu_path(tensor: Tensor) -> bool:
    """Whether a layer may take the path that is faster on a GPU, but rounds differently or adds in any order."""
    return tensor.device.type in GPU_TYPES and not torch.are_deterministic_algorithms_enabled()


def autocast(precision: str, device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, _DTYPES.get(precision), enabled=precision in _DTYPES)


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


def allow_tf32(precision: str, exact: bool, device: torch.device) -> None:
    """Convolutions have it anyway. In mixed precision, the float32 products that are left are float32 on purpose."""
    if device.type == "cuda" and precision == "32-true" and not exact:
        torch.set_float32_matmul_precision("high")


def require_exact_kernels() -> None:
    """Launchers, libraries and callbacks can all change these settings, and the bits would differ without a sign."""
    changed = {
        "torch.set_num_threads": torch.get_num_threads() != 1,
        "torch.use_deterministic_algorithms": not torch.are_deterministic_algorithms_enabled(),
        "torch.backends.cudnn.benchmark": torch.backends.cudnn.benchmark,
    }
    if names := [name for name, is_changed in changed.items() if is_changed]:
        raise UserError(f"exact=true cannot hold: a model or callback changed {listing(names)}. Remove that change.")
