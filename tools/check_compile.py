"""Compares compile=true with eager: two ranks, a stop within an epoch, a resume on one. Takes minutes, to compile.

Further arguments are passed to `train`, such as `trainer.accelerator=cuda` or `exact=true micro_batch_size=1`.
"""

import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch._dynamo.utils import counters

from detfit.datasets.demo import write_shapes
from harness import TINY, WITH_FAULTS, checkpoint, distance, rows, run

RECIPE = ("size_buckets=2", "image_size=96", "epochs=3", "optim=sgd")
STOP_AT_STEP = 9


class Graphs(Callback):
    """Writes each step's shape and the graphs compiled so far, to FOLDER/graphs-RANK.jsonl."""

    def __init__(self, folder: str, backend: str) -> None:
        self.folder = Path(folder)
        torch.compile = partial(torch.compile, backend=backend)

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, item: Any, _: int) -> None:
        shapes = [list(batch.images.shape) for batch in item.batches if item.step_images == module.config.batch_size]
        with (self.folder / f"graphs-{trainer.global_rank}.jsonl").open("a") as file:
            print(json.dumps({"shapes": shapes, "graphs": counters["stats"]["unique_graphs"]}), file=file)


def compare(folder: Path, *command: str, backend: str = "inductor", **options: Any) -> dict[str, Any]:
    """How far compiled training ends from eager, as a share of the last steps' way, and what the ranks compiled."""
    watch = (*WITH_FAULTS, f"+callbacks.graphs={{_target_:check_compile.Graphs,folder:'{folder}',backend:{backend}}}")
    eager, compiled = folder / "eager", folder / "compiled"
    run(*command, f"run_dir={eager}", "trainer.devices=1", **options)
    first = (f"run_dir={compiled}", "compile=true", "trainer.devices=2", f"stop_at_step={STOP_AT_STEP}")
    run(*command, *watch, *first, **options)
    by_rank, halfway = [rows(folder, f"graphs-{rank}.jsonl") for rank in range(2)], checkpoint(compiled)["state_dict"]
    run("train", *watch, f"resume={compiled}", "trust_code=true", "trainer.devices=1", **options)
    weights, expected = (checkpoint(run_dir)["state_dict"] for run_dir in (compiled, eager))
    return {
        "same names": list(weights) == list(expected),
        "difference": distance(weights, expected) / distance(halfway, expected),
        "graphs": [steps[-1]["graphs"] for steps in by_rank],
        "steps that compiled for a known shape": [_recompiles(steps) for steps in by_rank],
    }


def _recompiles(steps: list[dict[str, Any]]) -> list[int]:
    seen, graphs, found = [], 0, []
    for number, step in enumerate(steps, 1):
        if step["graphs"] > graphs and all(shape in seen for shape in step["shapes"]):
            found.append(number)
        seen, graphs = seen + step["shapes"], step["graphs"]
    return found


def main() -> None:
    gpus = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")}
    with tempfile.TemporaryDirectory() as name:
        write_shapes(Path(name, "data"), train=14, val=4)
        command = ("train", *TINY, *RECIPE, f"data.root={name}/data", *sys.argv[1:])
        found = compare(Path(name), *command, seconds=3600, env=gpus)
    print(found)
    sound = found["same names"] and found["difference"] < 0.01 and all(found["graphs"])
    sys.exit(not sound or any(found["steps that compiled for a known shape"]))


if __name__ == "__main__":
    main()
