"""The region proposal network."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import RPNHead

from detfit.config.schema import RcnnModel
from detfit.models.rcnn.geometry import BoxCoder, LossTerm, clip, has_area, image_numbers, match, pick, sample, take
from detfit.models.rcnn.nms import survivors
from detfit.models.rcnn.pooling import FeatureMaps

NMS_THRESHOLD = 0.7
PROPOSAL_CODER = BoxCoder(1.0, 1.0)


class AnchorScores(NamedTuple):
    anchors: Tensor  # (A, 4)
    logits: Tensor  # (B, A)
    deltas: Tensor  # (B, A, 4)
    level_sizes: list[int]


class Proposals(NamedTuple):
    boxes: Tensor  # (B, P, 4), the best first
    anchors: Tensor  # (B, P), the anchor that each came from
    real: Tensor  # (B, P), false for what pads an image with fewer


class ProposalNetwork(nn.Module):
    def __init__(self, config: RcnnModel, strides: Sequence[int]) -> None:
        super().__init__()
        anchor_sides = [(config.anchor_scale * stride,) for stride in strides]
        self.head = RPNHead(config.fpn_channels, len(config.anchor_ratios), conv_depth=config.rpn_convs)
        self.anchor_generator = AnchorGenerator(anchor_sides, [config.anchor_ratios] * len(strides))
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

    def propose(self, scores: AnchorScores, sizes: Tensor, count: int) -> Proposals:
        """Each image's best `count` boxes, after NMS within each pyramid level. `sizes` is (B, 2)."""
        level_anchors, level_boxes, start = [], [], 0
        for level_size in scores.level_sizes:
            anchors = start + best(scores.logits[:, start : start + level_size], count)
            boxes = PROPOSAL_CODER.decode(take(scores.deltas, anchors), scores.anchors[anchors])
            level_anchors.append(anchors)
            level_boxes.append(clip(boxes, sizes[:, None]))
            start = start + level_size
        boxes, anchors = torch.cat(level_boxes, dim=1), torch.cat(level_anchors, dim=1)
        real = survivors(level_boxes, NMS_THRESHOLD) & has_area(boxes, 1e-3)
        order = best(torch.where(real, scores.logits.gather(1, anchors), -math.inf), count)
        # Padding is pooled too, and no region can be pooled at NaN.
        return Proposals(take(boxes, order).nan_to_num(), anchors.gather(1, order), real.gather(1, order))

    def score_chosen(self, features: FeatureMaps, images: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
        """(R,) logits and (R, 4) deltas of some anchors, worked out again from the pixels that each one sees.

        The loss reads a few hundred anchors of an image, so a backward pass over whole maps would mostly carry zeros.
        """
        places, shapes = anchors // len(self.config.anchor_ratios), anchors % len(self.config.anchor_ratios)
        patches, inside = features.patches(images, places, radius=len(self.head.conv))
        for convolution, activation in self.head.conv:
            patches = activation(F.conv2d(patches * inside, convolution.weight, convolution.bias))
            inside = inside[:, :, 1:-1, 1:-1]
        logits, deltas = self.head.cls_logits(patches).flatten(1), self.head.bbox_pred(patches).flatten(1)
        return pick(logits, shapes).float(), pick(deltas.unflatten(1, (-1, 4)), shapes).float()

    def losses(self, features: FeatureMaps, anchors: Tensor, truth: Tensor, seeds: Tensor) -> dict[str, LossTerm]:
        matches = match(truth, anchors[None], low=0.3, high=self.config.anchor_positive_iou, rescue=True)
        identities = torch.arange(len(anchors), device=anchors.device)
        chosen = sample(matches, identities, seeds, self.config.anchors_per_image, positive_share=0.5)
        wanted = PROPOSAL_CODER.encode(take(truth, chosen.truth), anchors[chosen.rows])
        logits, deltas = self.score_chosen(features, image_numbers(chosen.rows), chosen.rows.flatten())
        objectness = F.binary_cross_entropy_with_logits(
            logits.view_as(chosen.rows), chosen.positive.float(), reduction="none"
        )
        return {
            "rpn_objectness": LossTerm.of(objectness, chosen.real),
            "rpn_box": LossTerm.of(box_loss(deltas.view_as(wanted), wanted, chosen.positive), chosen.real),
        }


def box_loss(deltas: Tensor, wanted: Tensor, positive: Tensor) -> Tensor:
    """For each row of (..., 4) deltas. What is `wanted` of a row that is not positive may be NaN."""
    wanted = torch.where(positive[..., None], wanted, 0)
    return F.smooth_l1_loss(deltas, wanted, beta=1 / 9, reduction="none").sum(dim=-1) * positive


def best(scores: Tensor, count: int) -> Tensor:
    """The positions of each row's highest scores. Ties, which bf16 makes common, go to the first."""
    return scores.argsort(dim=1, descending=True, stable=True)[:, :count]
