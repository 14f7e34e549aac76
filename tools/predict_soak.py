"""Runs `predict` over 100,000 images with a stub for a model, and fails if memory grows by 2% while it predicts."""

import argparse
import json
import statistics
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

import detfit
from detfit.datasets.demo import write_shapes
from harness import Command, run

MOST_GROWTH = 0.02
DETECTIONS = 5


class Stub(detfit.Detector):
    """The same few detections with masks in every image, at next to no cost."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def losses(self, batch: detfit.Batch) -> dict[str, torch.Tensor]:
        return {"stub": self.weight.square().expand(len(batch))}

    def predict(self, batch: detfit.Batch) -> list[detfit.Instances]:
        boxes = torch.arange(DETECTIONS)[:, None] * 4.0 + torch.tensor([0, 0, 20, 20])
        labels, scores = torch.zeros(DETECTIONS, dtype=torch.int64), torch.linspace(0.6, 1, DETECTIONS)
        return [detfit.Instances(boxes, labels, torch.ones(DETECTIONS, 4, 4), scores, boxes)] * len(batch)


def megabytes(command: Command) -> float:
    """Of the launcher and the ranks, with shared pages counted once."""
    total = 0
    for process in command.group():
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=100_000)
    parser.add_argument("overrides", nargs="*", help="for predict, such as pictures=false or checkpoint=CKPT")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        data, model, source, out = (Path(name, part) for part in ("data", "model", "source", "out"))
        write_shapes(data, train=4, val=4)
        (options_folder := Path(name, "options/model")).mkdir(parents=True)
        (options_folder / "stub.yaml").write_text("_target_: predict_soak.Stub\nmasks: true\n")
        stub = ("--config-dir", options_folder.parent, "model=stub", "image_size=64")
        run("train", *stub, f"data.root={data}", "epochs=1", f"run_dir={model}")
        source.mkdir()
        for number in range(options.images):
            (source / f"photo_{number:07}.png").symlink_to(data / f"train/train_{number % 4:04}.png")
        job = (f"checkpoint={model}", "trust_code=true", f"source={source}", "threshold=0.5", f"run_dir={out}")
        predicting, finishing = [], [0.0]
        with Command("predict", *job, *options.overrides) as command:
            while command.running:
                (predicting if command.ranks() or not predicting else finishing).append(megabytes(command))
                time.sleep(0.5)
            outcome = command.wait()
        if outcome.code:
            sys.exit(outcome.output)
        results = out / "predictions.json"
        count, size = len(json.loads(results.read_bytes())), results.stat().st_size / 2**20
    fifth = len(predicting) // 5
    early, late = statistics.median(predicting[fifth : 2 * fifth]), statistics.median(predicting[-fifth:])
    print(f"{options.images} images, {count} detections ({size:.0f} MB) in {outcome.seconds:.0f} s.")
    print(f"Second fifth of the prediction {early:.0f} MB, last fifth {late:.0f} MB: {late / early - 1:+.2%}.")
    print(f"Peak {max(predicting):.0f} MB, and {max(finishing):.0f} MB while the final files were written.")
    sys.exit(late / early - 1 >= MOST_GROWTH)


if __name__ == "__main__":
    main()
