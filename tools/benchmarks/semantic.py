"""Semantic segmentation, beside a stock U-Net on the same backbone. `--data` is CamVid, as SegNet's tutorial has it."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measuring import Figures, Options, at_least

TOOLS = Path(__file__).parents[1]
SHORT_RUN_EPOCHS = (1, 2, 3, 4, 6)


def time_to_miou(options: Options) -> Iterator[str]:
    """Training seconds until a stock U-Net's final mIoU, in the shortest whole run that ends there."""
    if options.stock:
        goal, stock_seconds = options.stock
    else:
        figures = options.new_folder() / "figures.json"
        stock = _run(["benchmarks.stock_unet", options.data, options.accelerator, figures], figures)
        goal, stock_seconds = stock["miou"], stock["seconds"]
    yield f"stock: mIoU {goal:.3f} in {stock_seconds:.0f} s"
    for epochs in SHORT_RUN_EPOCHS:
        ours = _detfit(options, epochs)
        yield f"detfit, {epochs} epochs: mIoU {ours['miou']:.3f} in {ours['seconds']:.0f} s"
        if ours["miou"] >= goal:
            yield f"ratio {at_least(stock_seconds / ours['seconds'], 3)}"
            return
    yield "MISSED: no run got there"


def _detfit(options: Options, epochs: int) -> Figures:
    """One validation, at the end, so that no lucky epoch is picked."""
    folder = options.new_folder()
    figures = folder / "figures.json"
    recipe = ["+experiment=semantic", "size=small", f"epochs={epochs}", "val.every_epochs=1000"]
    placement = [f"trainer.accelerator={options.accelerator}", "trainer.devices=1", "trainer.precision=32-true"]
    paths = [f"--config-dir={TOOLS}", f"data.root='{options.data}'", f"run_dir='{folder / 'run'}'"]
    clock = f"+callbacks.clock={{_target_:benchmarks.training_clock.TrainingClock,path:'{figures}'}}"
    return _run(["detfit", "train", *paths, *recipe, *placement, clock], figures)


def _run(arguments: list[object], figures: Path) -> Figures:
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(TOOLS)}, capture_output=True, text=True)
    if done.returncode:
        raise ChildProcessError(f"{command} failed:\n{done.stdout}{done.stderr}")
    return json.loads(figures.read_text())
