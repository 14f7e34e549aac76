"""The box head and the mask head. Each runs once over all of a batch's regions. Class 0 is the background here."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.detection.faster_rcnn import FastRCNNConvFCHead, FastRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import batched_nms

from detfit.config.schema import RcnnModel
from detfit.models.detector import float32
from detfit.models.rcnn.geometry import BoxCoder, LossTerm, clip, has_area, image_numbers, match, pick, sample
from detfit.models.rcnn.pooling import mask_targets, pool
from detfit.models.rcnn.proposals import Proposals
from detfit.structures import Instances

BOX_CODER = BoxCoder(10.0, 5.0)
_BOX_SIDE, _MASK_SIDE = 7, 14
_FIRST_TRUTH_IDENTITY = 2**30  # above every anchor's


class Regions(NamedTuple):
    """The boxes that one image trains the heads on, the positives first."""

    boxes: Tensor
    classes: Tensor
    objects: Tensor
    deltas: Tensor


def assign_regions(proposals: Proposals, target: Instances, seed: int, count: int) -> Regions:
    """The true boxes join the proposals, so that the heads have positives from the first step."""
    boxes = torch.cat([proposals.boxes, target.boxes])
    identities = torch.cat([proposals.anchors, _FIRST_TRUTH_IDENTITY + torch.arange(len(target), device=boxes.device)])
    matches = match(target.boxes, boxes, low=0.5, high=0.5)
    rows = sample(matches, identities, seed, count, positive_share=0.25)
    boxes, objects = boxes[rows], matches.truth[rows]
    if not len(target):
        return Regions(boxes, torch.zeros_like(objects), objects, torch.zeros_like(boxes))
    classes = torch.where(matches.positive[rows], target.labels[objects] + 1, 0)
    return Regions(boxes, classes, objects, BOX_CODER.encode(target.boxes[objects], boxes))


def moved(boxes: Tensor, logits: Tensor, deltas: Tensor, size: Tensor) -> Tensor:
    """One image's boxes, each where the box head puts it for its likeliest class."""
    likeliest = pick(deltas, logits[:, 1:].argmax(dim=1) + 1).nan_to_num()  # no region can be pooled at NaN
    return clip(BOX_CODER.decode(likeliest, boxes), size)


class RegionHeads(nn.Module):
    def __init__(
        self, config: RcnnModel, strides: Sequence[int], class_count: int, norm: Callable[[int], nn.Module]
    ) -> None:
        super().__init__()
        self.config, self.strides = config, list(strides)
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

    def score_boxes(self, features: list[Tensor], boxes: list[Tensor]) -> tuple[Tensor, Tensor]:
        """(R, C + 1) class logits and (R, C + 1, 4) box deltas."""
        logits, deltas = self.box_predictor(self.box_head(self._pool(features, boxes, _BOX_SIDE)))
        return logits.float(), deltas.float().reshape(-1, self.box_predictor.cls_score.out_features, 4)

    def mask_logits(self, features: list[Tensor], boxes: list[Tensor], classes: Tensor) -> Tensor:
        """(R, 28, 28), for each box's own class."""
        logits = self.mask_predictor(self.mask_head(self._pool(features, boxes, _MASK_SIDE)))
        return pick(logits, classes).float()

    def box_losses(self, features: list[Tensor], regions: list[Regions]) -> dict[str, LossTerm]:
        boxes = [item.boxes for item in regions]
        logits, deltas = self.score_boxes(features, boxes)
        classes, wanted = torch.cat([item.classes for item in regions]), torch.cat([item.deltas for item in regions])
        images = image_numbers(boxes)
        box = F.smooth_l1_loss(pick(deltas, classes), wanted, beta=1 / 9, reduction="none").sum(dim=1)
        return {
            "class": LossTerm.of(-pick(logits.log_softmax(dim=1), classes), images, len(regions)),
            "box": LossTerm.of(box * (classes > 0), images, len(regions)),
        }

    def mask_loss(self, features: list[Tensor], regions: list[Regions], targets: list[Instances]) -> LossTerm:
        boxes, classes, wanted = [], [], []
        for item, target in zip(regions, targets, strict=True):
            assert target.masks is not None
            usable = item.classes > 0
            if len(target):
                usable &= (target.masks.flatten(1).amax(dim=1) > 0)[item.objects]
            rows = torch.nonzero(usable)[: self.config.mask_rois_per_image, 0]
            boxes.append(item.boxes[rows])
            classes.append(item.classes[rows])
            wanted.append(mask_targets(target.masks, item.objects[rows], item.boxes[rows], 2 * _MASK_SIDE))
        logits = self.mask_logits(features, boxes, torch.cat(classes))
        losses = F.binary_cross_entropy_with_logits(logits, torch.cat(wanted), reduction="none").mean(dim=(1, 2))
        return LossTerm.of(losses, image_numbers(boxes), len(regions))

    def detections(
        self, proposals: Tensor, logits: Tensor, deltas: Tensor, size: Tensor, least_score: float, most: int
    ) -> Instances:
        """One image's boxes after thresholding and NMS within each class."""
        scores = logits.softmax(dim=1)[:, 1:]
        boxes = clip(BOX_CODER.decode(deltas[:, 1:], proposals[:, None]), size)
        rows, labels = torch.nonzero((scores > least_score) & has_area(boxes, 1e-2)).unbind(dim=1)
        boxes, scores = boxes[rows, labels], scores[rows, labels]
        keep = batched_nms(boxes, scores, labels, self.config.nms_threshold)[:most]
        return Instances(boxes[keep], labels[keep], scores=scores[keep])

    def _pool(self, features: list[Tensor], boxes: list[Tensor], side: int) -> Tensor:
        with float32(features[0].device):
            return pool(features[:-1], self.strides, boxes, side, self.config.roi_samples, self.config.aligned_rois)
