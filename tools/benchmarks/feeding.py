"""Whether a loader can keep up with a GPU."""

import pickle
import time
from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.measuring import Figures, Options, in_turns
from detfit.config.compose import compose
from detfit.datasets.intake import load_dataset
from detfit.loading.batches import TrainingBatches
from detfit.loading.samples import SampleReader
from detfit.loading.step_plan import Sharding, StepPlan, Timeline, steps_per_epoch
from detfit.structures.geometry import Resize

LOADED_STEPS, IMAGES_PER_STEP = 36, 4
LOADED_SIZES = {"640 pixels": Resize("longest", 640), "coco_seg_r50's size": Resize("shortest", 800)}


def loading(options: Options) -> Iterator[str]:
    """A worker's milliseconds and megabytes for an image with masks, under the standard augmentation."""
    torch.set_num_threads(1)
    config = compose([f"data.root='{options.data}'"]).config
    split = load_dataset(config.data).splits["train"]
    plan = StepPlan(split, 0, IMAGES_PER_STEP, Timeline(steps_per_epoch(split, IMAGES_PER_STEP), LOADED_STEPS))
    reader, sharding = SampleReader(split, apply_exif=True, masks=True), Sharding(1, IMAGES_PER_STEP, False)

    def load(batches: TrainingBatches) -> Figures:
        seconds = sent = images = 0
        for step in range(LOADED_STEPS):
            start = time.perf_counter()
            item = batches[step]
            seconds += time.perf_counter() - start
            sent, images = sent + len(pickle.dumps(item)), images + item.step_images
        return {"ms": 1e3 * seconds / images, "mb": sent / images / 1e6}

    sides = [TrainingBatches(reader, plan, sharding, 0, size, config.augment, 0) for size in LOADED_SIZES.values()]
    for name, found in zip(LOADED_SIZES, in_turns(options.repeats, *(partial(load, s) for s in sides)), strict=True):
        yield f"at {name}: {found['ms']:.1f} ms, {found['mb']:.1f} MB"
