"""The R-CNN's inference for an export: the same steps as `Rcnn.predict`, but on padded tensors throughout.

No shape depends on the data and nothing loops over images, so one graph serves any batch, and can have fixed shapes.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import roi_align

from detfit.models.detector import Limits
from detfit.models.rcnn.geometry import clip, has_area, image_numbers, take
from detfit.models.rcnn.heads import BOX_CODER, RegionHeads, moved
from detfit.models.rcnn.pooling import FeatureMaps
from detfit.models.rcnn.proposals import NMS_THRESHOLD, PROPOSAL_CODER, AnchorScores
from detfit.models.rcnn.voting import voted
from detfit.structures.batches import Instances

_LOWEST_LOGIT = -1e30


@torch.library.custom_op("detfit::survivors", mutates_args=())
def survivors(boxes: Tensor, scores: Tensor, least_score: Tensor, threshold: float) -> Tensor:
    """(G, K) bool: what NMS keeps in each group of (G, K, 4) boxes. `onnx_graph` writes it as ONNX's operator."""
    raise NotImplementedError("It is only traced.")


@survivors.register_fake
def _(boxes: Tensor, scores: Tensor, least_score: Tensor, threshold: float) -> Tensor:
    return scores.new_empty(scores.shape, dtype=torch.bool)


class StackedMaps(FeatureMaps):
    """The levels one below the other in a single map, so that one RoIAlign pools the boxes of all."""

    def __init__(self, maps: Sequence[Tensor], strides: Sequence[int]) -> None:
        super().__init__(maps, strides)
        # RoIAlign repeats a map's outermost pixels.
        framed = [F.pad(level, (1, 1, 1, 1), "replicate") for level in maps[: len(strides)]]
        self._stack = torch.cat([F.pad(level, (0, framed[0].shape[3] - level.shape[3])) for level in framed], dim=2)
        tops = accumulate((level.shape[2] for level in framed[:-1]), initial=0)
        self._tops = torch.stack([torch.scalar_tensor(top) for top in tops])

    def pool(self, images: Tensor, boxes: Tensor, side: int, samples: int, aligned: bool) -> Tensor:
        levels = self.levels_for(boxes)
        boxes = boxes / torch.tensor(self._strides, dtype=torch.float32)[levels, None] + 1
        boxes = boxes + self._tops[levels, None] * torch.tensor([0.0, 1.0, 0.0, 1.0])
        regions = torch.cat([images[:, None].float(), boxes], dim=1)
        return roi_align(self._stack, regions, side, sampling_ratio=samples, aligned=aligned)


def propose(scores: AnchorScores, sizes: Tensor, count: int | torch.SymInt) -> tuple[Tensor, Tensor]:
    """As `ProposalNetwork.propose`: (B, P, 4) boxes, and which of them are real."""
    level_boxes, level_logits = [], []
    parts = (own.split(scores.level_sizes, dim=1) for own in (scores.logits, scores.deltas, scores.anchors[None]))
    for logits, deltas, anchors in zip(*parts, strict=True):
        logits, rows = _highest(logits, count)
        boxes = clip(PROPOSAL_CODER.decode(take(deltas, rows), anchors[0][rows]), sizes[:, None])
        real = survivors(boxes, logits, torch.tensor(_LOWEST_LOGIT), NMS_THRESHOLD) & has_area(boxes, 1e-3)
        level_boxes.append(boxes)
        level_logits.append(torch.where(real, logits, _LOWEST_LOGIT))
    logits, rows = _highest(torch.cat(level_logits, dim=1), count)
    return take(torch.cat(level_boxes, dim=1), rows), logits > _LOWEST_LOGIT


def detect(
    heads: RegionHeads, features: FeatureMaps, proposals: Tensor, real: Tensor, sizes: Tensor, limits: Limits
) -> Instances:
    images, regions = image_numbers(real), proposals.flatten(0, 1)
    logits, deltas = heads.score_boxes(features, images, regions)
    if heads.config.refine_boxes:
        regions = moved(regions, logits, deltas, sizes[images])
        later_logits, deltas = heads.score_boxes(features, images, regions)
        logits = (logits + later_logits) / 2
    boxes = clip(BOX_CODER.decode(deltas[:, 1:], regions[:, None]), sizes[images, None])
    all_scores = torch.where(has_area(boxes, 1e-2) & real.reshape(-1, 1), logits.softmax(dim=1)[:, 1:], 0)

    # Each class of each image is a group for NMS.
    (batch, count), classes = real.shape, all_scores.shape[1]
    boxes, scores = (own.unflatten(0, (batch, count)).transpose(1, 2) for own in (boxes, all_scores))
    kept = survivors(boxes.flatten(0, 1), scores.flatten(0, 1), limits.least_score, heads.config.nms_threshold)
    scores, rows = _highest(torch.where(kept.reshape(batch, classes, count), scores, 0).flatten(1), limits.most)
    if not limits.fixed_shapes:  # the mask head is too costly to run on padding
        found: Any = (scores > 0).sum(dim=1).max().clamp(min=1).item()
        torch._check(found >= 1)
        scores, rows = (own.index_select(1, torch.arange(found)) for own in (scores, rows))
    boxes, labels = take(boxes.flatten(1, 2), rows), rows // count
    if heads.config.box_voting:
        voters = moved(regions, logits, deltas, sizes[images]).unflatten(0, (batch, count))
        boxes = voted(boxes, labels, voters, all_scores.unflatten(0, (batch, count)))
    if not heads.config.masks:
        return Instances(boxes, labels, scores=scores)
    masks = heads.mask_logits(features, image_numbers(labels), boxes.flatten(0, 1), labels.flatten() + 1).sigmoid()
    return Instances(boxes, labels, masks.unflatten(0, labels.shape), scores)


def _highest(scores: Tensor, count: int | torch.SymInt) -> tuple[Tensor, Tensor]:
    return scores.topk(torch.sym_min(count, scores.shape[1]))
