"""Tries detfit on this machine's GPUs, without a network, and writes one Markdown file.

Each part runs in processes of its own, under a time limit, and a part that fails stops no other.
"""

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from benchmarks import medium
from detfit.config.compose import as_override
from detfit.datasets.demo import write_shapes
from detfit.doctor.checks import CHECKS
from detfit.doctor.comparing import checkpoint, deviations, rows
from detfit.doctor.trials import TINY
from detfit.messages import counted

TOOLS = Path(__file__).parent

# Each part's share of the time for one GPU. The compiled run comes last, and also gets what the others have left.
TRAINING_SHARE, CHECKING_SHARE = 0.15, 0.45
SHORT_DOCTOR = ("versions", "devices", "all_reduce", "host_reads")
TIMED_BY_DOCTOR = ("speed", "peak_memory")  # left out, since other checks run beside it
MOST_DEVIATION = 2e-2  # as in doctor
STOCK_BYTES_PER_IMAGE = 3 * 2**30  # an estimate, with room to spare
LAST_LINES = 40


class PartError(Exception):
    """The message is the end of the command's output."""


@dataclass
class Part:
    name: str
    status: str = "not run"
    text: str = ""
    seconds: float = 0.0
    figures: dict[str, Any] = field(default_factory=dict)


@dataclass
class Machine:
    gpus: int
    scratch: Path
    seconds: float  # for the parts on one GPU

    def run(self, arguments: list[object], deadline: float, **variables: str) -> str:
        """`python -m ARGUMENTS`, and its output. Nothing that it starts outlives it."""
        environment = os.environ | {"PYTHONPATH": str(TOOLS), "HF_HUB_OFFLINE": "1"} | variables
        command = [sys.executable, "-m", *map(str, arguments)]
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = subprocess.Popen(command, cwd=TOOLS.parent, env=environment, start_new_session=True, **streams)
            try:
                code = process.wait(max(0, deadline - time.monotonic()))
                ending = f"It exited with code {code}."
            except subprocess.TimeoutExpired:
                code, ending = None, "It ran out of time. Give it more: make gpu-report MINUTES=30"
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            log.seek(0)
            output = log.read().strip()
        if code != 0:
            raise PartError("\n".join([*output.splitlines()[-LAST_LINES:], ending]))
        return output


def attempt(name: str, work: Callable[[float], str | dict[str, Any]], seconds: float) -> Part:
    """`work` gets its deadline, and returns text or figures."""
    part, start = Part(name, "passed"), time.monotonic()
    try:
        result = work(start + seconds)
        part.text, part.figures = (result, {}) if isinstance(result, str) else ("", result)
    except Exception as error:
        part.status, part.text = "failed", str(error) if isinstance(error, PartError) else repr(error)
    part.seconds = time.monotonic() - start
    print(f"{name}: {part.status}, {part.seconds:.0f} s", flush=True)
    return part


def cuda_tests(machine: Machine, deadline: float) -> str:
    """`doctor` has a part of its own."""
    selection = ["-m", "cuda", "--ignore=tests/doctor", "-n", 4, "-q", "--tb=short", "-p", "no:cacheprovider"]
    return machine.run(["pytest", *selection, f"--basetemp={machine.scratch / 'tests'}"], deadline).splitlines()[-1]


def doctor(machine: Machine, deadline: float) -> str:
    checks = [name for name in CHECKS if name not in TIMED_BY_DOCTOR] if machine.gpus else SHORT_DOCTOR
    folder = as_override("run_dir", machine.scratch / "doctor")
    return machine.run(["detfit", "doctor", "--only", ",".join(checks), *folder], deadline).partition("\n\n")[0]


def resume(machine: Machine, deadline: float) -> str:
    """Two steps on each device in turn, against an unbroken run. As in `doctor`, rounding is kept small."""
    gpu = "cuda" if machine.gpus else "cpu"
    data, unbroken, moved = (machine.scratch / name for name in ("shapes", "unbroken", "moved"))
    write_shapes(data, train=12, val=2)
    recipe = [*TINY, "model.proposals=8", "model.rois_per_image=48", "epochs=2", *as_override("data.root", data)]

    def train(device: str, *settings: str) -> None:
        placement = [f"trainer.accelerator={device}", "trainer.devices=1"]
        machine.run(["detfit", "train", *placement, *settings], deadline, NVIDIA_TF32_OVERRIDE="0")

    train(gpu, *recipe, *as_override("run_dir", unbroken))
    train(gpu, *recipe, *as_override("run_dir", moved), "stop_at_step=2")
    train("cpu", *as_override("resume", moved), "stop_at_step=4")
    train(gpu, *as_override("resume", moved))
    found = deviations(moved, unbroken, checkpoint(unbroken, "step-0000003.ckpt")["state_dict"])
    devices = [row["device"] for row in rows(moved, "system.jsonl") if row["event"] == "start"]
    apart = ", ".join(f"{name} {value:.1e}" for name, value in found.items())
    text = f"On {', '.join(devices)}. Relative to an unbroken run: {apart} (limit {MOST_DEVIATION:.0e})."
    if not all(value < MOST_DEVIATION for value in found.values()):
        raise PartError(text)
    return text


def benchmark(machine: Machine, side: str, devices: int, deadline: float) -> dict[str, Any]:
    accelerator, data = "cuda" if machine.gpus else "cpu", machine.scratch / "data"
    folder = Path(tempfile.mkdtemp(dir=machine.scratch))
    figures = folder / "figures.json"
    if machine.gpus:
        gpu = torch.cuda.get_device_properties(0)
        batch, size, warm_up = max(medium.PRESET.batch_size, devices), medium.IMAGE_SIZE, 4
        timed = 24 if gpu.major >= 8 else 8  # a fast GPU has to outrun the steps that the loader has made ahead
        if side == "stock":  # it has one pass a step
            batch = devices * max(1, min(batch // devices, gpu.total_memory // STOCK_BYTES_PER_IMAGE))
    else:  # this shows only that the benchmark works
        batch, size, warm_up, timed = 1, 64, 1, 1
    if side == "stock":
        arguments = [data, figures, accelerator, devices, batch // devices, size, warm_up, timed]
        machine.run(["benchmarks.medium", *arguments], deadline)
    else:
        measurement = f"{{_target_:benchmarks.medium.Measurement,path:'{figures}',warm_up:{warm_up},timed:{timed}}}"
        settings = [
            *medium.settings(machine.scratch),
            f"batch_size={batch}",
            f"image_size={size}",
            "val.at_start=false",
        ]
        settings += [f"compile={side == 'compiled'}"]
        settings += [f"trainer.accelerator={accelerator}", f"trainer.devices={devices}", "guards.restarts=0"]
        settings += [*as_override("data.sources", [{"root": data, "weight": 100}]), "epochs=1", "logger=none"]
        settings += [*as_override("run_dir", folder / "run"), f"+callbacks.measurement={measurement}"]
        machine.run(["detfit", "train", *settings], deadline)
    return json.loads(figures.read_text()) | {"side": side, "devices": devices, "batch": batch}


def run_parts(machine: Machine) -> list[Part]:
    start, training_seconds = time.monotonic(), (TRAINING_SHARE if machine.gpus else CHECKING_SHARE) * machine.seconds
    medium.write_dataset(machine.scratch / "data", 64 if machine.gpus else 2)

    def timed(side: str, devices: int, seconds: float) -> Part:
        where = counted(devices, "GPU") if machine.gpus else "the CPU"
        return attempt(f"Benchmark on {where}: {side}", partial(benchmark, machine, side, devices), seconds)

    parts = [timed(side, 1, training_seconds) for side in ("stock", "eager")]
    if machine.gpus:
        checks = {"CUDA tests": cuda_tests, "doctor": doctor, "Resume from GPU to CPU and back": resume}
    else:
        checks = {"doctor, in short": doctor, "Resume on the CPU": resume}
    with ThreadPoolExecutor(len(checks)) as pool:  # most of their time goes to starting processes
        seconds = CHECKING_SHARE * machine.seconds
        parts += pool.map(lambda name: attempt(name, partial(checks[name], machine), seconds), checks)
    if not machine.gpus:
        on_a_gpu = ("CUDA tests", "doctor", "Resume from GPU to CPU and back", "Benchmark on a GPU, also compiled")
        return parts + [Part(name) for name in on_a_gpu]
    parts.append(timed("compiled", 1, start + machine.seconds - time.monotonic()))
    if machine.gpus > 1:
        parts += [timed(side, machine.gpus, 2 * training_seconds) for side in ("stock", "eager")]
        parts.append(timed("compiled", machine.gpus, CHECKING_SHARE * machine.seconds))
    return parts


def page(devices: list[str], parts: list[Part]) -> str:
    versions = ", ".join(f"{name} {version(name)}" for name in ("detfit", "torch", "torchvision", "lightning"))
    sections = [
        "# GPU report",
        ", ".join(devices) if devices else "**No GPU was found. This is the short form, and its speeds mean nothing.**",
        f"{versions}, CUDA {torch.version.cuda}, Python {platform.python_version()}, {os.cpu_count()} cores.",
        tabulate([(p.name, p.status, f"{p.seconds:.0f}") for p in parts], ["Part", "Result", "Seconds"], "github"),
    ]
    if measured := [part.figures for part in parts if part.figures]:
        sections += ["## Throughput", _throughput(measured)]
    for part in parts:
        if part.figures:
            shares = [(f"`{name[:140]}`".replace("|", "/"), f"{s:.1%}") for name, s in part.figures["kernels"].items()]
            sections += [f"## {part.name}", tabulate(shares, ["Dearest kernels", "Share of their time"], "github")]
        elif part.status != "not run":
            sections += [f"## {part.name}", f"````\n{part.text}\n````"]
    return "\n\n".join(sections) + "\n"


def _throughput(measured: list[dict[str, Any]]) -> str:
    rates = {(own["side"], own["devices"]): own["batch"] / own["step_seconds"] for own in measured}
    table = []
    for own in measured:
        side, devices = own["side"], own["devices"]
        rate, stock, alone = rates[side, devices], rates.get(("stock", devices)), rates.get((side, 1))
        ratios = [stock and rate / stock, alone and rate / alone / devices]
        memory = own["peak_bytes"] and own["peak_bytes"] / 1e9
        table.append([side, devices, own["batch"], rate, *ratios, memory, f"{own['waiting']:.0%}"])
    header = ["Run", "Devices", "Batch", "Images a second", "Of stock", "Of linear", "Peak GB", "Waiting for data"]
    return tabulate(table, header, "github", floatfmt=".2f", missingval="-")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(time.strftime("runs/gpu-report-%Y%m%d-%H%M%S.md")))
    parser.add_argument("--minutes", type=float, default=10, help="for one GPU; several take up to twice as long")
    options = parser.parse_args()
    if options.output.exists():
        parser.error(f"{options.output} exists. Choose another --output.")
    options.output.parent.mkdir(parents=True, exist_ok=True)
    gpus = torch.cuda.device_count()
    with tempfile.TemporaryDirectory() as scratch:
        parts = run_parts(Machine(gpus, Path(scratch), 0.95 * 60 * options.minutes))
    options.output.write_text(page(_device_names(gpus), parts), "utf-8")
    print(f"Report: {options.output}")
    sys.exit(1 if any(part.status == "failed" for part in parts) else 0)


def _device_names(gpus: int) -> list[str]:
    try:
        return [torch.cuda.get_device_name(gpu) for gpu in range(gpus)]
    except RuntimeError:  # doctor has said why
        return [f"{gpus} GPUs that torch cannot use"]


if __name__ == "__main__":
    main()
