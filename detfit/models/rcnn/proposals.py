"""The region proposal network."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import RPNHead
from torchvision.ops import nms

from detfit.config.schema import RcnnModel
from detfit.models.rcnn.geometry import BoxCoder, LossTerm, clip, has_area, image_numbers, match, pick, sample
from detfit.models.rcnn.pooling import patches_around
from detfit.structures import Batch

_ASPECT_RATIOS = (0.5, 1.0, 2.0)
_NMS_THRESHOLD = 0.7
_CODER = BoxCoder(1.0, 1.0)


class AnchorScores(NamedTuple):
    anchors: Tensor  # (A, 4)
    logits: Tensor  # (B, A)
    deltas: Tensor  # (B, A, 4)
    level_sizes: list[int]


class Proposals(NamedTuple):
    boxes: Tensor
    anchors: Tensor  # the anchor that each came from


class ProposalNetwork(nn.Module):
    def __init__(self, config: RcnnModel, strides: Sequence[int]) -> None:
        super().__init__()
        anchor_sides = [config.anchor_scale * stride for stride in strides]
        self.head = RPNHead(config.fpn_channels, len(_ASPECT_RATIOS), conv_depth=config.rpn_convs)
        self.anchor_generator = AnchorGenerator([(side,) for side in anchor_sides], [_ASPECT_RATIOS] * len(strides))
        self.config = config

    def forward(self, pixels: Tensor, features: list[Tensor]) -> AnchorScores:
        """Every anchor's scores, to propose from. They carry no gradient; see `score_chosen`."""
        # Not `no_grad`: autocast could cache weights without a gradient, and hand them to `score_chosen`.
        logit_maps, delta_maps = ([item.detach().float() for item in maps] for maps in self.head(features))
        # torchvision makes anchors in the dtype of the maps it is shown, so it is shown float32 ones.
        (anchors,) = self.anchor_generator(ImageList(pixels, [pixels.shape[-2:]]), logit_maps)
        logits = [item.permute(0, 2, 3, 1).flatten(1) for item in logit_maps]
        deltas = [item.permute(0, 2, 3, 1).reshape(item.shape[0], -1, 4) for item in delta_maps]
        return AnchorScores(anchors, torch.cat(logits, 1), torch.cat(deltas, 1), [item.shape[1] for item in logits])

    def propose(self, scores: AnchorScores, image: int, size: Tensor, count: int) -> Proposals:
        """One image's best `count` boxes, after NMS within each pyramid level."""
        logits, deltas = scores.logits[image], scores.deltas[image]
        kept_boxes, kept_anchors, start = [], [], 0
        for level_size in scores.level_sizes:
            anchors = start + best(logits[start : start + level_size], count)
            boxes = clip(_CODER.decode(deltas[anchors], scores.anchors[anchors]), size)
            keep = nms(boxes, logits[anchors], _NMS_THRESHOLD)
            kept_boxes.append(boxes[keep])
            kept_anchors.append(anchors[keep])
            start = start + level_size
        boxes, anchors = torch.cat(kept_boxes), torch.cat(kept_anchors)
        visible = torch.nonzero(has_area(boxes, 1e-3))[:, 0]
        keep = visible[best(logits[anchors[visible]], count)]
        return Proposals(boxes[keep], anchors[keep])

    def score_chosen(self, features: list[Tensor], images: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
        """(R,) logits and (R, 4) deltas of some anchors, worked out again from the pixels that each one sees.

        The loss reads a few hundred anchors of an image, so a backward pass over whole maps would mostly carry zeros.
        """
        places, shapes = anchors // len(_ASPECT_RATIOS), anchors % len(_ASPECT_RATIOS)
        patches, inside = patches_around(features, images, places, radius=len(self.head.conv))
        for convolution, activation in self.head.conv:
            patches = activation(F.conv2d(patches * inside, convolution.weight, convolution.bias))
            inside = inside[:, :, 1:-1, 1:-1]
        logits, deltas = self.head.cls_logits(patches).flatten(1), self.head.bbox_pred(patches).flatten(1)
        return pick(logits, shapes).float(), pick(deltas.unflatten(1, (-1, 4)), shapes).float()

    def losses(self, features: list[Tensor], scores: AnchorScores, batch: Batch) -> dict[str, LossTerm]:
        identities = torch.arange(len(scores.anchors), device=scores.anchors.device)
        chosen, positives, wanted = [], [], []
        for target, seed in zip(batch.targets, batch.seeds, strict=True):
            matches = match(target.boxes, scores.anchors, low=0.3, high=self.config.anchor_positive_iou, rescue=True)
            rows = sample(matches, identities, seed, self.config.anchors_per_image, positive_share=0.5)
            anchors = scores.anchors[rows]
            chosen.append(rows)
            positives.append(matches.positive[rows])
            wanted.append(_CODER.encode(target.boxes[matches.truth[rows]] if len(target) else anchors, anchors))
        images, rows, positive = image_numbers(chosen), torch.cat(chosen), torch.cat(positives).float()
        logits, deltas = self.score_chosen(features, images, rows)
        objectness = F.binary_cross_entropy_with_logits(logits, positive, reduction="none")
        box = F.smooth_l1_loss(deltas, torch.cat(wanted), beta=1 / 9, reduction="none").sum(dim=1)
        return {
            "rpn_objectness": LossTerm.of(objectness, images, len(batch)),
            "rpn_box": LossTerm.of(box * positive, images, len(batch)),
        }


def best(scores: Tensor, count: int) -> Tensor:
    """The positions of the highest scores. Ties, which bf16 makes common, go to the first."""
    if torch.jit.is_tracing():  # ONNX has no stable sort, but its ordinary one breaks ties the same way
        return scores.argsort(descending=True)[:count]
    return scores.argsort(descending=True, stable=True)[:count]
