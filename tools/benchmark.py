"""Runs detfit beside a stock stack, in turns, and prints medians, ratios and whether each target is met."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import (
    annotations,
    counting,
    feeding,
    fingerprints,
    growth,
    latency,
    semantic,
    strategy,
    training,
    validation,
)
from benchmarks.measuring import Options

WITH_DATASET = (
    training.throughput,
    training.ranks,
    training.mirroring,
    training.time_to_ap,
    training.best_ap,
    feeding.loading,
    latency.latency,
)
GENERATED = (
    counting.medium_step,
    validation.validation,
    annotations.opening,
    fingerprints.fingerprints,
    annotations.sharing,
    growth.growth,
    strategy.safe_ddp,
)
WITH_CAMVID = (semantic.time_to_miou,)
MEASURES = {measure.__name__: measure for measure in (*WITH_DATASET, *GENERATED, *WITH_CAMVID)}


def main() -> None:
    listed = "\n".join(f"  {name:12}{measure.__doc__}" for name, measure in MEASURES.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"measures:\n{listed}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measures", nargs="*", help="by default all but time_to_miou, which needs another dataset")
    parser.add_argument("--data", type=Path, help="holds train/, val/ and annotations/instances_{train,val}.json")
    parser.add_argument("--accelerator", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--devices", type=int, default=1, help="ranks, except where a measure sets its own")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--stock",
        type=float,
        nargs=2,
        metavar=("SCORE", "SECONDS"),
        help="for time_to_*: an earlier stock result",
    )
    parser.add_argument("--mirror", help="for mirroring: a URL to write under, in place of a temporary folder")
    parser.add_argument("--checkpoint", type=Path, help="for latency: a trained run")
    arguments = vars(parser.parse_args())
    names = arguments.pop("measures") or [name for name in MEASURES if MEASURES[name] not in WITH_CAMVID]
    if unknown := [name for name in names if name not in MEASURES]:
        parser.error(f"{unknown[0]} is not a measure. Choose from {', '.join(MEASURES)}.")
    if arguments["data"] is None and (needy := [name for name in names if MEASURES[name] not in GENERATED]):
        parser.error(f"{needy[0]} needs a dataset. Add --data DIR.")
    with tempfile.TemporaryDirectory() as folder:
        options = Options(scratch=Path(folder), **arguments)
        for name in names:
            print(f"{name}: {MEASURES[name].__doc__}", flush=True)
            for line in MEASURES[name](options):
                print(f"  {line}", flush=True)


if __name__ == "__main__":
    main()
