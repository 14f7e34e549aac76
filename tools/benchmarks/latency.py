"""One image from its decoded pixels to its prediction, in each engine."""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measuring import Figures, Options, in_turns

_IMAGES = 8
_EXPORTS = {"default": (), "fixed": ("fixed=true",)}


def latency(options: Options) -> Iterator[str]:
    """Milliseconds and peak memory for one image with --checkpoint, in PyTorch, onnxruntime and OpenVINO."""
    if options.checkpoint is None:
        yield "Left out. Add --checkpoint RUN_DIR."
        return
    assert options.data is not None
    cases = {"PyTorch": (options.checkpoint.absolute(), "pytorch")}
    for name, settings in _EXPORTS.items():
        path = options.new_folder() / "model.onnx"
        export = ["export", f"checkpoint={options.checkpoint}", f"output={path}", *settings]
        subprocess.run([sys.executable, "-m", "detfit", *export], check=True, capture_output=True)
        cases |= {f"onnxruntime, {name} graph": (path, "onnxruntime"), f"OpenVINO, {name} graph": (path, "openvino")}
    images = sorted((options.data.absolute() / "val").iterdir())[:_IMAGES]
    sides = [lambda case=case: measure(*case, options.accelerator, images) for case in cases.values()]
    for name, own in zip(cases, in_turns(options.repeats, *sides), strict=True):
        yield f"{name}: {own['ms']:.0f} ms, {own['cpu ms']:.0f} ms of CPU time, {own['MB']:.0f} MB at the peak"


def measure(path: Path, engine: str, accelerator: str, images: list[Path]) -> Figures:
    """In a program of its own: a spawned process would import the benchmark, and torch with it."""
    command = [sys.executable, "-m", "benchmarks.latency", path, engine, accelerator, *images]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], check=True, capture_output=True, text=True)
    return dict(zip(("ms", "cpu ms", "MB"), map(float, done.stdout.split()), strict=True))


def _main(path: str, engine: str, accelerator: str, *files: str) -> None:
    """On one thread. OpenVINO stays on the CPU, and so does an onnxruntime that has no CUDA."""
    from PIL import Image

    import detfit
    from detfit import runtime

    if engine == "pytorch":
        import torch

        torch.set_num_threads(1)
        model = detfit.load(path, device=accelerator)
    else:
        providers = ["CUDAExecutionProvider"] if accelerator == "cuda" else []
        model = runtime.load(path, engine, providers=[*providers, "CPUExecutionProvider"], threads=1)
    images, times = [Image.open(file).copy() for file in files], []
    for image in images * 2:
        wall, cpu = time.perf_counter(), time.process_time()
        model.predict(image)
        times.append((time.perf_counter() - wall, time.process_time() - cpu))
    medians = [1000 * statistics.median(own) for own in zip(*times[len(images) :], strict=True)]  # of the second round
    # getrusage would give the parent's peak, if that is higher.
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    print(*medians, int(peak.split()[1]) / 1024)


if __name__ == "__main__":
    _main(*sys.argv[1:])
