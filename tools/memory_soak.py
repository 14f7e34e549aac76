"""Trains 50 short epochs on two ranks, with loader workers and mask validation, and fails if memory grows by 2%."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from detfit.datasets.demo import write_shapes
from harness import TINY, rows, run

MOST_GROWTH = 0.02


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=50)
    epochs = parser.parse_args().epochs
    with tempfile.TemporaryDirectory() as name:
        data, run_dir = Path(name, "data"), Path(name, "run")
        write_shapes(data, train=24, val=12)
        settings = ["trainer.devices=2", "data.workers=2", "guards.memory_every_seconds=0.5", f"epochs={epochs}"]
        output = run(
            "train", *TINY, "image_size=128", f"data.root={data}", f"run_dir={run_dir}", *settings, seconds=3600
        ).output
        readings = [row["host_mb"] for row in rows(run_dir, "system.jsonl") if row["event"] == "memory"]
    fifth = len(readings) // 5
    early, late = statistics.median(readings[fifth : 2 * fifth]), statistics.median(readings[-fifth:])
    warned = "Memory is growing" in output
    print(f"Second fifth of the run {early:.0f} MB, last fifth {late:.0f} MB: {late / early - 1:+.2%}.")
    print("The guard warned." if warned else "The guard stayed quiet.")
    sys.exit(warned or late / early - 1 >= MOST_GROWTH)


if __name__ == "__main__":
    main()
