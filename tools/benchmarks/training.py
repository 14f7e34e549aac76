"""Measures of training. Each run is a real command in a process of its own."""

import json
import os
import statistics
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from operator import itemgetter
from pathlib import Path

from benchmarks import stock
from benchmarks.measuring import Figures, Options, at_least, at_most, in_turns
from benchmarks.stopwatch import WARM_UP_STEPS

TOOLS = Path(__file__).parents[1]
TIMED_STEPS = 6
NO_LEARNING = 1e-12
SHORT_RUN_EPOCHS = (10, 15, 20, 30)
CPU_RANKS = "trainer.devices=2"  # two ranks of one thread use two cores better than one rank of two
STOCK_NETWORK = (
    "+experiment=stock_network",
    f"optim.lr={NO_LEARNING}",
    "val.every_epochs=1000",
    f"image_size={stock.IMAGE_SIZE}",
    "trainer.precision=32-true",
)


def throughput(options: Options) -> Iterator[str]:
    """Images a second with the same network, precision and batch."""
    batch = stock.IMAGES_PER_RANK * options.devices
    steps = WARM_UP_STEPS + TIMED_STEPS
    # The mask head's work follows the number of good proposals. So neither side learns, and both are timed over one
    # epoch of the same images.
    options = replace(options, data=_first_images(options, batch * TIMED_STEPS))
    theirs, ours = in_turns(
        options.repeats,
        partial(_stock, options, steps, NO_LEARNING),
        partial(_detfit, options, *STOCK_NETWORK, f"batch_size={batch}", f"stop_at_step={steps}"),
    )
    stock_rate, rate = (batch * TIMED_STEPS / side["seconds"] for side in (theirs, ours))
    yield f"stock {stock_rate:.2f}, detfit {rate:.2f}: ratio {at_least(rate / stock_rate, 1.3)}"
    yield f"regions through the mask head: stock {theirs['mask_regions']:.0f}, detfit {ours['mask_regions']:.0f}"


def ranks(options: Options) -> Iterator[str]:
    """Two ranks against one, with a thread each and no workers; and the cost of the guards and of exact."""
    settings = ["+experiment=narrow", f"image_size={stock.IMAGE_SIZE}", "batch_size=8", "data.workers=0"]
    settings += ["trainer.precision=32-true", "val.every_epochs=1000", f"stop_at_step={WARM_UP_STEPS + TIMED_STEPS}"]
    train = partial(_detfit, options, *settings, OMP_NUM_THREADS="1")

    def two_apart() -> Figures:
        """What the machine allows: two separate runs at once, which share its caches and its memory bus."""
        on_gpus = options.accelerator == "cuda"
        with ThreadPoolExecutor(2) as pool:
            runs = pool.map(train, [f"trainer.devices={[number] if on_gpus else 1}" for number in range(2)])
        return max(runs, key=itemgetter("seconds"))

    sides = (["trainer.devices=1"], ["trainer.devices=2"], ["trainer.devices=2", "exact=true"])
    one, two, exact, apart = in_turns(options.repeats, *(partial(train, *side) for side in sides), two_apart)
    yield (
        f"seconds a step: one rank {one['seconds'] / TIMED_STEPS:.2f}, two {two['seconds'] / TIMED_STEPS:.2f}: "
        f"ratio {at_least(one['seconds'] / two['seconds'], 1.8)}"
    )
    yield f"two separate runs do {2 * one['seconds'] / apart['seconds']:.2f} times the work of one"
    yield f"percent of a two-rank step in the guards: {at_most(100 * two['guard_seconds'] / two['seconds'], 2)}"
    yield f"an exact two-rank step takes {exact['seconds'] / two['seconds']:.2f} times as long"


def mirroring(options: Options) -> Iterator[str]:
    """What save.mirror adds to a short run that saves every ten epochs, the last upload included."""
    train = partial(_detfit, options, "epochs=30", "val.every_epochs=10")

    def mirrored() -> Figures:
        return train(f"save.mirror='{options.mirror or options.scratch}/{uuid.uuid4().hex}'")

    plain, copied = (side["wall_seconds"] for side in in_turns(options.repeats, train, mirrored))
    yield f"seconds {plain:.1f}, with the mirror {copied:.1f}: percent added {at_most(100 * (copied / plain - 1), 2)}"


def time_to_ap(options: Options) -> Iterator[str]:
    """Training seconds until the stock recipe's final mask AP, in the shortest run whose median of seeds ends there."""
    goal, stock_seconds = options.stock or itemgetter("ap", "training_seconds")(_stock(options, steps=-1))
    yield f"stock: mask AP {goal:.3f} in {stock_seconds:.0f} s" + ", as given" * bool(options.stock)
    for epochs in SHORT_RUN_EPOCHS:
        runs = _seeds(options, f"epochs={epochs}")
        ap, seconds = (statistics.median(run[key] for run in runs) for key in ("ap", "training_seconds"))
        yield f"detfit, {epochs} epochs: mask AP {ap:.3f} ({_listed(runs, 'ap', '.3f')}) in {seconds:.0f} s"
        if ap >= goal:
            yield f"ratio {at_least(stock_seconds / seconds, 15)}"
            return
    yield "MISSED: no run got there"


def best_ap(options: Options) -> Iterator[str]:
    """Final mask AP of the planned recipe, which is to end within ten minutes on two cores, over seeds."""
    runs = _seeds(options, *[CPU_RANKS] * (options.accelerator == "cpu"))
    yield f"mask AP {_listed(runs, 'ap', '.3f')}: mean {at_least(statistics.mean(run['ap'] for run in runs), 0.6)}"
    longest = max(run["wall_seconds"] for run in runs)
    yield f"seconds for the whole command {_listed(runs, 'wall_seconds', '.0f')}: longest {at_most(longest, 600)}"


def _seeds(options: Options, *settings: str) -> list[Figures]:
    """One validation, at the end, so that no lucky epoch is picked."""
    return [_detfit(options, *settings, "val.every_epochs=1000", f"seed={seed}") for seed in range(options.repeats)]


def _listed(runs: list[Figures], key: str, form: str) -> str:
    return ", ".join(format(run[key], form) for run in runs)


def _first_images(options: Options, count: int) -> Path:
    root = options.new_folder()
    (root / "annotations").mkdir()
    for split in ("train", "val"):
        (root / split).symlink_to((options.data / split).absolute())
        content = json.loads((options.data / (file := f"annotations/instances_{split}.json")).read_bytes())
        kept = {image["id"]: image for image in content["images"][:count]}
        annotations = [row for row in content["annotations"] if row["image_id"] in kept]
        (root / file).write_text(json.dumps(content | {"images": list(kept.values()), "annotations": annotations}))
    return root


def _stock(options: Options, steps: int, lr: float = stock.LR) -> Figures:
    timings = options.new_folder() / "timings.json"
    return _run(["benchmarks.stock", options.data, options.accelerator, options.devices, steps, lr, timings], timings)


def _detfit(options: Options, *settings: str, **environment: str) -> Figures:
    folder = options.new_folder()
    timings = folder / "timings.json"
    placement = [f"trainer.accelerator={options.accelerator}", f"trainer.devices={options.devices}"]
    stopwatch = f"+callbacks.stopwatch={{_target_:benchmarks.stopwatch.Stopwatch,path:'{timings}'}}"
    paths = [f"data.root='{options.data}'", f"run_dir='{folder / 'run'}'"]
    return _run(
        ["detfit", "train", f"--config-dir={TOOLS}", *placement, *paths, stopwatch, *settings], timings, **environment
    )


def _run(arguments: list[object], timings: Path, **environment: str) -> Figures:
    start = time.perf_counter()
    command, env = [sys.executable, "-m", *map(str, arguments)], os.environ | environment | {"PYTHONPATH": str(TOOLS)}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode:
        raise ChildProcessError(f"{command} failed:\n{done.stdout}{done.stderr}")
    return json.loads(timings.read_text()) | {"wall_seconds": time.perf_counter() - start}
