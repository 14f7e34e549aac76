"""From the mask head's output to box and mask AP, without the network."""

import re
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from pycocotools import mask as coco_mask
from torchmetrics.detection import MeanAveragePrecision
from torchvision.models.detection.roi_heads import paste_masks_in_image

from benchmarks.measuring import Figures, Options, at_least, at_most, in_fresh_process, in_turns
from detfit.inference.detect import as_arrays
from detfit.structures.batches import Instances
from detfit.structures.rows import Row
from detfit.tasks.instances.metrics.errors import find_errors
from detfit.tasks.instances.metrics.scoring import Truth, score
from detfit.tasks.instances.rows import detection_rows

IMAGES, DETECTIONS, OBJECTS, SIZE = 5, 100, 10, (1500, 2000)


def validation(options: Options) -> Iterator[str]:
    """Validation outside the network, with 100 masks an image at 2000x1500 pixels."""
    theirs, ours = in_turns(
        options.repeats, *(partial(in_fresh_process, _measure, side, options.accelerator) for side in (_stock, _detfit))
    )
    yield f"mask AP: stock {theirs['ap']:.3f}, detfit {ours['ap']:.3f}"
    yield (
        f"seconds an image: stock {theirs['seconds']:.3f}, detfit {ours['seconds']:.3f}: "
        f"ratio {at_least(theirs['seconds'] / ours['seconds'], 20)}"
    )
    yield f"peak MB of the process: stock {theirs['mb']:.0f}, detfit {ours['mb']:.0f}"
    yield (
        f"peak MB above that before: stock {theirs['added_mb']:.0f}, detfit {ours['added_mb']:.0f}: "
        f"share {at_most(ours['added_mb'] / theirs['added_mb'], 0.25)}"
    )


def _measure(side, device: str) -> Figures:
    images = [_image(position) for position in range(IMAGES)]
    found = [instances.to(device) for instances, _ in images]
    before, start = _status_mb("VmRSS"), time.perf_counter()
    ap = side(found, [truth for _, truth in images])
    seconds, peak = (time.perf_counter() - start) / IMAGES, _status_mb("VmHWM")
    return {"ap": ap, "seconds": seconds, "mb": peak, "added_mb": peak - before}


def _stock(found: list[Instances], truths: list[list[Row]]) -> float:
    metric = MeanAveragePrecision(iou_type=("bbox", "segm"))
    for item, truth in zip(found, truths, strict=True):
        masks = paste_masks_in_image(item.masks[:, None], item.boxes, SIZE)[:, 0] > 0.5
        rles = [coco_mask.frPyObjects(row["segmentation"], *SIZE)[0] for row in truth]
        wanted = {"boxes": item.boxes[:OBJECTS], "labels": item.labels[:OBJECTS]}
        wanted["masks"] = torch.from_numpy(coco_mask.decode(rles)).permute(2, 0, 1).bool()
        metric.update([{"boxes": item.boxes, "labels": item.labels, "scores": item.scores, "masks": masks}], [wanted])
    return float(metric.compute()["segm_map"])


def _detfit(found: list[Instances], truths: list[list[Row]]) -> float:
    rows = [row for position, item in enumerate(found) for row in detection_rows(as_arrays(item), position, SIZE, SIZE)]
    truth = Truth(["a", "b"], [SIZE] * IMAGES, [row for image in truths for row in image], DETECTIONS)
    find_errors(truth.rows, rows, range(IMAGES))
    return [score(truth, rows, kind, range(IMAGES), "hotcoco") for kind in ("bbox", "segm")][1].metrics["ap"]


def _image(position: int) -> tuple[Instances, list[Row]]:
    """Detected ellipses of 40 to 600 pixels a side. The first few are also the truth."""
    random = np.random.default_rng(position)
    sides = random.uniform(40, 600, (DETECTIONS, 2))
    corners = random.uniform(0, SIZE[::-1] - sides)
    boxes = torch.tensor(np.hstack([corners, corners + sides]), dtype=torch.float32)
    axis = (torch.arange(28) + 0.5) / 14 - 1
    masks = torch.sigmoid(20 * (1 - torch.hypot(axis[:, None], axis))).repeat(DETECTIONS, 1, 1)
    labels, scores = torch.arange(DETECTIONS) % 2, torch.tensor(random.random(DETECTIONS), dtype=torch.float32)
    angles = np.linspace(0, 2 * np.pi, 40, endpoint=False)
    circle = (1 + np.stack([np.cos(angles), np.sin(angles)], axis=1)) / 2
    truth = [
        {"image_id": position, "category_id": n % 2, "iscrowd": 0, "area": float(np.pi / 4 * side.prod())}
        | {"bbox": [*corner.tolist(), *side.tolist()], "segmentation": [(corner + side * circle).ravel().tolist()]}
        for n, (corner, side) in enumerate(zip(corners[:OBJECTS], sides, strict=False))
    ]
    return Instances(boxes, labels, masks, scores, boxes), truth


def _status_mb(name: str) -> float:
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
