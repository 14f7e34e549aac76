"""`CocoAP` in the place of `MeanAveragePrecision`."""

import json
import os
from pathlib import Path

import torch
from torchmetrics.detection import MeanAveragePrecision

from ddp_programs.parts import ONE, STOCK, Toy, numbers, ours, program


def image(number):
    """A prediction and its truth, which overlap less as `number` grows."""
    axis, pair = torch.arange(64), []
    for shift in (2 * int(number), 0):
        inside = (axis >= shift) & (axis < shift + 40)
        box = torch.tensor([[shift, shift, shift + 40.0, shift + 40]])
        shapes = {"boxes": box, "masks": (inside & inside[:, None])[None]}
        pair.append([shapes | {"labels": torch.tensor([1]), "scores": torch.tensor([0.1 + int(number) / 10])}])
    return pair


class Detects(Toy):
    def __init__(self, metric):
        super().__init__()
        self.metric = metric

    def validation_step(self, batch, _):
        for number in batch:
            self.metric.update(*image(number))

    def on_validation_epoch_end(self):
        self.log_dict({key: value.float() for key, value in self.metric.compute().items() if key.endswith("map")})


def metric(side, **options):
    return (ours.CocoAP if side.name == "SafeDDP" else MeanAveragePrecision)(**options)


@program(ONE)
def boxes_and_masks_on_uneven_shards(side):
    return side.trainer().validate(Detects(metric(side, iou_type=("bbox", "segm"))), numbers(5))


@program(ONE)
def torchmetrics_own_class_on_uneven_shards(side):
    return side.trainer().validate(Detects(MeanAveragePrecision(iou_type="segm")), numbers(5))


@program(STOCK, forks=True)
def used_before_a_fork(side):
    metric(side)(*image(0))
    return side.trainer({"start_method": "fork"}).validate(Detects(metric(side)), numbers(4))


@program(ONE)
def export(side):
    (own := metric(side)).update(*image(1))
    own.tm_to_coco(name := f"export{os.getpid()}")
    return [row["score"] for row in json.loads(Path(f"{name}_preds.json").read_text())]


@program(ONE, raises=True)
def fractional_labels(side):
    preds, target = image(0)
    metric(side)([preds[0] | {"labels": preds[0]["scores"]}], target)
