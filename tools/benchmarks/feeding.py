"""What can leave a GPU idle: a step that waits for the host, and a loader that cannot keep up."""

import pickle
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.measuring import Figures, Options, at_most, in_turns
from benchmarks.stock import IMAGE_SIZE, Stock
from detfit.config.compose import compose
from detfit.datasets.intake import load_dataset
from detfit.loading.batches import TrainingBatches
from detfit.loading.samples import SampleReader
from detfit.loading.step_plan import Sharding, StepPlan, Timeline, steps_per_epoch
from detfit.models.build import ModelSpec, build_detector
from detfit.models.profiling import OperationCounter
from detfit.models.synthetic import synthetic_batch
from detfit.structures.batches import Batch
from detfit.structures.geometry import Resize

OBJECTS_PER_IMAGE, LOADED_STEPS, IMAGES_PER_STEP = 3, 36, 4
LOADED_SIZES = {"640 pixels": Resize("longest", 640), "coco_seg_r50's size": Resize("shortest", 800)}


def operations(options: Options) -> Iterator[str]:
    """Operations and host reads in a forward and backward pass of a Mask R-CNN, at 2 and at 8 images."""
    device, resize = options.accelerator, Resize("longest", IMAGE_SIZE)
    ours = build_detector(compose(["model=mask_rcnn"]).config, ModelSpec(["a"], [1], 100)).to(device).train()
    theirs = Stock(2, 1, 0).model.to(device).train()

    def stock_pass(batch: Batch) -> Callable[[], dict[str, Tensor]]:
        targets = [{"boxes": own.boxes, "labels": own.labels + 1, "masks": own.masks} for own in batch.targets]
        return partial(theirs, list(batch.images / 255), targets)

    for name, pass_for in (("torchvision", stock_pass), ("detfit", lambda batch: partial(ours.losses, batch))):
        counts = []
        for images in (1, 2, 8):  # the first pass moves the anchors
            forward = pass_for(synthetic_batch([OBJECTS_PER_IMAGE] * images, resize, 1, masks=True).to(device))
            with OperationCounter() as count:
                sum(forward().values()).sum().backward()
            counts.append(count)
        _, two, eight = counts
        yield f"{name}: operations {two.operations}, {eight.operations}; reads {two.host_reads}, {eight.host_reads}"
    yield f"ratio {at_most(eight.operations / two.operations, 1.1)}, reads {at_most(eight.host_reads, 4)}"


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
