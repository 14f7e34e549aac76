"""The box head and the mask head. Each runs once over all of a batch's regions. Class 0 is the background here."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.detection.faster_rcnn import FastRCNNConvFCHead, FastRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import batched_nms

from detfit.config.schema import RcnnModel
from detfit.models.rcnn.geometry import (
    BoxCoder,
    LossTerm,
    clip,
    has_area,
    image_numbers,
    match,
    pick,
    sample,
    take,
    true_first,
)
from detfit.models.rcnn.pooling import FeatureMaps, mask_targets
from detfit.models.rcnn.proposals import Proposals, box_loss
from detfit.models.rcnn.voting import voted
from detfit.structures.batches import BatchTruth, Instances

BOX_CODER = BoxCoder(10.0, 5.0)
_BOX_SIDE, _MASK_SIDE = 7, 14
_FIRST_TRUTH_IDENTITY = 2**30  # above every anchor's
_VOTED_AT_ONCE = 512  # detections, each of which meets every proposal
_LEAST_MASK_ROWS = 2  # a compiled mask head serves any number from here on


class Regions(NamedTuple):
    """The boxes that each image trains the heads on, (B, R, ...), the positives first."""

    boxes: Tensor
    classes: Tensor
    objects: Tensor
    deltas: Tensor  # meaningful for the positives only
    real: Tensor  # false for what pads an image with fewer


def assign_regions(proposals: Proposals, truth: BatchTruth, seeds: Tensor, count: int) -> Regions:
    """The true boxes join the proposals, so that the heads have positives from the first step."""
    boxes = torch.cat([proposals.boxes, truth.boxes], dim=1)
    numbers = torch.arange(truth.labels.shape[1], device=boxes.device).expand_as(truth.labels)
    identities = torch.cat([proposals.anchors, _FIRST_TRUTH_IDENTITY + numbers], dim=1)
    real = torch.cat([proposals.real, truth.boxes.any(dim=2)], dim=1)
    matches = match(truth.boxes, boxes, low=0.5, high=0.5)
    matches = matches._replace(positive=matches.positive & real, negative=matches.negative & real)
    chosen = sample(matches, identities, seeds, count, positive_share=0.25)
    boxes, classes = take(boxes, chosen.rows), (truth.labels.gather(1, chosen.truth) + 1) * chosen.positive
    return Regions(boxes, classes, chosen.truth, BOX_CODER.encode(take(truth.boxes, chosen.truth), boxes), chosen.real)


def moved(boxes: Tensor, logits: Tensor, deltas: Tensor, size: Tensor) -> Tensor:
    """One image's boxes, each where the box head puts it for its likeliest class."""
    likeliest = pick(deltas, logits[:, 1:].argmax(dim=1) + 1).nan_to_num()  # no region can be pooled at NaN
    return clip(BOX_CODER.decode(likeliest, boxes), size)


class RegionHeads(nn.Module):
    def __init__(self, config: RcnnModel, class_count: int, norm: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.config = config
        channels = config.fpn_channels
        self.box_head = FastRCNNConvFCHead(
            (channels, _BOX_SIDE, _BOX_SIDE), [channels] * config.box_convs, config.box_layers, norm
        )
        self.box_predictor = FastRCNNPredictor(config.box_layers[-1], class_count + 1)
        for layer, deviation in ((self.box_predictor.cls_score, 0.01), (self.box_predictor.bbox_pred, 0.001)):
            nn.init.normal_(layer.weight, std=deviation)
            nn.init.zeros_(layer.bias)
        if config.masks:
            self.mask_head = MaskRCNNHeads(channels, [config.mask_channels] * config.mask_convs, 1, norm)
            self.mask_predictor = MaskRCNNPredictor(config.mask_channels, config.mask_channels, class_count + 1)
            # From near zero, Adam moves all these weights one way, and the masks cannot fall below or rise above 0.5.
            nn.init.normal_(self.mask_predictor.mask_fcn_logits.weight, std=config.mask_channels**-0.5)

    def score_boxes(self, features: FeatureMaps, images: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """(R, C + 1) class logits and (R, C + 1, 4) box deltas, for (R, 4) boxes in their (R,) images."""
        logits, deltas = self.box_predictor(self.box_head(self._pool(features, images, boxes, _BOX_SIDE)))
        return logits.float(), deltas.float().reshape(-1, self.box_predictor.cls_score.out_features, 4)

    def mask_logits(self, features: FeatureMaps, images: Tensor, boxes: Tensor, classes: Tensor) -> Tensor:
        """(R, 28, 28), for each box's own class."""
        logits = self.mask_predictor(self.mask_head(self._pool(features, images, boxes, _MASK_SIDE)))
        return pick(logits, classes).float()

    def box_losses(self, features: FeatureMaps, regions: Regions, unlabelled: Tensor | None) -> dict[str, LossTerm]:
        """A region without a label may show any of its image's (B, C) `unlabelled` classes, so those get no loss."""
        logits, deltas = self.score_boxes(features, image_numbers(regions.real), regions.boxes.flatten(0, 1))
        classes = regions.classes.flatten()
        if unlabelled is not None:
            ignored = F.pad(unlabelled, (1, 0))[:, None] & (regions.classes == 0)[:, :, None]
            logits = logits.masked_fill(ignored.flatten(0, 1), -math.inf)
        box = box_loss(pick(deltas, classes).view_as(regions.deltas), regions.deltas, regions.classes > 0)
        return {
            "class": LossTerm.of(-pick(logits.log_softmax(dim=1), classes).view_as(box), regions.real),
            "box": LossTerm.of(box, regions.real),
        }

    def mask_loss(self, features: FeatureMaps, regions: Regions, truth: BatchTruth) -> LossTerm:
        """Reads the number of positives from the device: the mask head is too costly to run on padding."""
        usable = (regions.classes > 0) & truth.has_mask.gather(1, regions.objects)
        usable &= usable.cumsum(dim=1) <= self.config.mask_rois_per_image
        rows = true_first(usable.flatten())[: max(_LEAST_MASK_ROWS, int(usable.sum()))]
        images, boxes = rows // usable.shape[1], regions.boxes.flatten(0, 1)[rows]
        logits = self.mask_logits(features, images, boxes, regions.classes.flatten()[rows])
        wanted = mask_targets(truth, images, regions.objects.flatten()[rows], boxes, 2 * _MASK_SIDE)
        losses = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none").mean(dim=(1, 2))
        return LossTerm.of(losses.new_zeros(usable.numel()).scatter(0, rows, losses).view_as(usable), usable)

    def detections(
        self, proposals: Tensor, logits: Tensor, deltas: Tensor, size: Tensor, least_score: float, most: int
    ) -> Instances:
        """One image's boxes after thresholding and NMS within each class."""
        scores = logits.softmax(dim=1)[:, 1:]
        boxes = clip(BOX_CODER.decode(deltas[:, 1:], proposals[:, None]), size)
        rows, labels = torch.nonzero((scores > least_score) & has_area(boxes, 1e-2)).unbind(dim=1)
        keep = batched_nms(boxes[rows, labels], scores[rows, labels], labels, self.config.nms_threshold)[:most]
        rows, labels = rows[keep], labels[keep]
        found = boxes[rows, labels]
        if self.config.box_voting:
            voters = moved(proposals, logits, deltas, size)
            parts = zip(found[None].split(_VOTED_AT_ONCE, 1), labels[None].split(_VOTED_AT_ONCE, 1), strict=True)
            found = torch.cat([voted(*part, voters[None], scores[None])[0] for part in parts])
        return Instances(found, labels, scores=scores[rows, labels])

    def _pool(self, features: FeatureMaps, images: Tensor, boxes: Tensor, side: int) -> Tensor:
        return features.pool(images, boxes, side, self.config.roi_samples, self.config.aligned_rois)
