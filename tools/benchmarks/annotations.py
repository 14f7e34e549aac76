"""Opening and sharing annotations the size of COCO's training set."""

import contextlib
import io
import multiprocessing
import os
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import psutil
from pycocotools.coco import COCO
from torch.utils.data import DataLoader

from benchmarks.measuring import Figures, Options, at_least, at_most, in_fresh_process, in_turns
from detfit.config.compose import compose
from detfit.datasets.intake import load_dataset
from detfit.datasets.masks import segmentation
from detfit.distributed import collectives
from detfit.distributed.launch import launch
from detfit.distributed.topology import find_topology

COCO_IMAGES, OBJECTS_PER_IMAGE, CORNERS = 118_000, 860 / 118, 27
RANKS, WORKERS = 2, 4
_FILE = "annotations/instances_train.json"


def opening(options: Options) -> Iterator[str]:
    """Seconds to open 118,000 images with 860,000 polygons. detfit also finds the images and checks every object."""
    root, cache = generated(options, COCO_IMAGES), options.new_folder()
    in_fresh_process(open_in_detfit, root, cache)
    theirs, first, cached = (
        side["seconds"]
        for side in in_turns(
            options.repeats,
            partial(in_fresh_process, _open_in_pycocotools, root),
            lambda: in_fresh_process(open_in_detfit, root, options.new_folder()),
            partial(in_fresh_process, open_in_detfit, root, cache),
        )
    )
    yield f"pycocotools {theirs:.1f}, detfit {first:.1f}: ratio {at_least(theirs / first, 2)}"
    yield f"cached: {at_most(cached, 2)}"


def sharing(options: Options) -> Iterator[str]:
    """MB that those annotations add to 2 ranks of 4 workers that have read them all, shared pages counted once."""

    def added(side: Callable[[Path, Path], float]) -> Figures:
        large, small = (
            in_fresh_process(side, generated(options, images), options.new_folder()) for images in (COCO_IMAGES, 100)
        )
        return {"mb": large - small}

    theirs, ours = in_turns(options.repeats, partial(added, _stock_job_mb), partial(added, _detfit_job_mb))
    yield f"stock {theirs['mb']:.0f}, detfit {ours['mb']:.0f}: share {at_most(ours['mb'] / theirs['mb'], 0.2)}"


def generated(options: Options, image_count: int) -> Path:
    """A dataset with COCO's bytes an object, and empty files for images."""
    root = options.scratch / f"generated-{image_count}"
    if not root.exists():
        in_fresh_process(_generate, root, image_count)
    return root


def open_in_detfit(root: Path, cache: Path) -> Figures:
    os.environ["DETFIT_CACHE"] = str(cache)
    config = compose([f"data.root='{root}'"]).config.data
    start = time.perf_counter()
    load_dataset(config, with_validation=False)
    return {"seconds": time.perf_counter() - start}


def _open_in_pycocotools(root: Path) -> Figures:
    start = time.perf_counter()
    coco = _coco(root)
    return {"seconds": time.perf_counter() - start, "objects": len(coco.anns)}


def _coco(root: Path) -> COCO:
    with contextlib.redirect_stdout(io.StringIO()):
        return COCO(root / _FILE)


def _generate(root: Path, image_count: int) -> None:
    random, count = np.random.default_rng(0), round(image_count * OBJECTS_PER_IMAGE)
    images = [{"id": n, "file_name": f"{n:012}.jpg", "width": 640, "height": 480} for n in range(image_count)]
    for folder in ("train", "annotations"):
        (root / folder).mkdir(parents=True)
    for image in images:
        (root / "train" / image["file_name"]).touch()
    points = (random.uniform(0, 300, (count, 1, 2)) + random.uniform(0, 150, (count, CORNERS, 2))).round(2)
    boxes = np.hstack([points.min(axis=1), np.ptp(points, axis=1)]).round(2)
    annotations = []
    for n, image in enumerate(random.integers(image_count, size=count).tolist()):
        row = {"segmentation": [points[n].ravel().tolist()], "area": boxes[n, 2:].prod().item(), "iscrowd": 0}
        row |= {"image_id": image, "bbox": boxes[n].tolist(), "category_id": n % 80 + 1, "id": n + 1}
        annotations.append(msgspec.Raw(msgspec.json.encode(row)))
    categories = [{"id": n, "name": f"class {n}"} for n in range(1, 81)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (root / _FILE).write_bytes(msgspec.json.encode(content))


class _Reader:
    """Reads each image's annotations as a dataset would, and leaves out the pixels."""

    def __init__(self, read: Callable[[int], object]) -> None:
        self._read = read

    def __getitem__(self, position: int) -> int:
        self._read(position)
        return position


def _epoch_mb(read: Callable[[int], object], image_count: int, job_pid: int) -> float:
    """Memory of the whole job, while every rank's workers are still alive."""
    own = np.random.default_rng(0).permutation(image_count)[collectives.rank() :: RANKS].tolist()
    context = multiprocessing.get_context("fork")
    warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores is the point
    loader = DataLoader(
        _Reader(read), 64, sampler=own, num_workers=WORKERS, persistent_workers=True, multiprocessing_context=context
    )
    for _ in loader:
        pass
    collectives.all_gather(None)
    job = psutil.Process(job_pid)
    used = sum(process.memory_full_info().pss for process in [job, *job.children(recursive=True)]) / 2**20
    return collectives.all_gather(used)[0]


def _stock_rank(root: Path, job_pid: int, _: object) -> float:
    coco = _coco(root)

    def read(position: int) -> object:
        return [(np.array(row["bbox"]), np.array(row["segmentation"])) for row in coco.imgToAnns[position]]

    return _epoch_mb(read, len(coco.imgs), job_pid)


def _detfit_rank(split, job_pid: int, _: object) -> float:
    def read(position: int) -> object:
        rows, size = split.object_rows(position), split.size(position)
        return split.path(position), split.objects.boxes[rows], [segmentation(split.objects, row, size) for row in rows]

    return _epoch_mb(read, len(split), job_pid)


def _stock_job_mb(root: Path, cache: Path) -> float:
    return _on_ranks(partial(_stock_rank, root, os.getpid()))


def _detfit_job_mb(root: Path, cache: Path) -> float:
    os.environ["DETFIT_CACHE"] = str(cache)
    dataset = load_dataset(compose([f"data.root='{root}'"]).config.data, with_validation=False)
    return _on_ranks(partial(_detfit_rank, dataset.splits["train"], os.getpid()))


def _on_ranks(work: Callable[[object], float]) -> float:
    trainer = compose(["trainer.accelerator=cpu", f"trainer.devices={RANKS}"]).config.trainer
    return launch(work, find_topology(trainer), hang_seconds=3600)
