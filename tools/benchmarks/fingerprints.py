"""What comparing and remembering the images adds to opening a dataset for training."""

import os
import shutil
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.annotations import generated
from benchmarks.measuring import Figures, Options, in_fresh_process, in_turns
from detfit.config.compose import compose
from detfit.datasets.intake import load_dataset
from detfit.datasets.scaling_choice import settle_scaling
from detfit.datasets.splits.leaks import training_fingerprints, without_trained_images
from detfit.messages import logger

_CASES = ((20_000, 1000), (1500, 300), (1500, 0))  # training and validation images


def fingerprints(options: Options) -> Iterator[str]:
    """CPU seconds to open a dataset of 640 x 480 JPEGs for training, without and with fingerprints."""
    for train, val in _CASES:
        root = _with_pictures(options, train, val)
        seconds = in_turns(options.repeats, partial(in_fresh_process, _open, root, options.scratch))[0]
        yield f"{train} + {val} images: " + ", ".join(f"{name} {value:.2f}" for name, value in seconds.items())


def _with_pictures(options: Options, train: int, val: int) -> Path:
    root, random = options.new_folder(), np.random.default_rng(0)
    (root / "annotations").mkdir()
    for split, count in (("train", train), ("val", val)):
        if not count:
            continue
        source = generated(options, count)
        shutil.copy(source / "annotations/instances_train.json", root / f"annotations/instances_{split}.json")
        (root / split).mkdir()
        for file in sorted((source / "train").iterdir()):
            cells = Image.fromarray(random.integers(0, 255, (30, 40, 3), dtype=np.uint8))
            cells.resize((640, 480), Image.Resampling.NEAREST).save(root / split / file.name, quality=95)
    return root


def _open(root: Path, scratch: Path) -> Figures:
    logger.setLevel("ERROR")
    seconds = {}
    for side, settings in (("without", ["data.group_by=name", "data.leaked_images=keep"]), ("with", [])):
        config = compose([f"data.root='{root}'", *settings]).config.data
        os.environ["DETFIT_CACHE"] = str(scratch / f"cache-{os.getpid()}-{side}")
        for turn in ("first", "again"):
            start = time.process_time()
            dataset = settle_scaling(load_dataset(config), ())
            if side == "with":
                without_trained_images(dataset, training_fingerprints(dataset), config)
            dataset.fingerprint()
            seconds[f"{turn} {side}"] = time.process_time() - start
    return seconds
