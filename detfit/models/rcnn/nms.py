"""Non-maximum suppression for a whole batch.

torchvision's takes one image a call, goes through its boxes one after the other, and makes the host wait in each call.
Ours compares all pairs at once, so it leaves crowded images to torchvision's, which needs one bit for a pair.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import nms

from detfit.models.rcnn.geometry import pairwise_iou

_ROUNDS_BETWEEN_READS = (24, 128)
_MOST_BOXES = 2048  # of a group; their pairs take 16 MB a tensor for each image


def survivors(groups: Sequence[Tensor], threshold: float) -> Tensor:
    """(B, all boxes) bool: what greedy NMS keeps within each of the (B, K, 4) `groups`, whose best boxes come first.

    A box survives unless a better survivor overlaps it. Applied to all boxes at once, each round of that rule settles
    another link of every chain of overlaps (Cluster-NMS; Zheng et al., 2021), and real chains are short.
    """
    longest = max(boxes.shape[1] for boxes in groups)
    if longest > _MOST_BOXES:
        return torch.cat([torch.stack([_survivors_of_one(own, threshold) for own in boxes]) for boxes in groups], dim=1)
    # For each box, the better ones of its group that overlap it.
    rivals = [F.pad((pairwise_iou(own, own) > threshold).tril_(-1), (0, longest - own.shape[1])) for own in groups]
    numbers = torch.cat([torch.arange(own.shape[1], device=own.device) for own in groups]).repeat(len(groups[0]))
    worse, rival = torch.cat(rivals, dim=1).flatten(0, 1).nonzero().unbind(dim=1)
    better, none = worse - numbers[worse] + rival, torch.zeros_like(numbers, dtype=torch.bool)
    alive = ~none
    for rounds in (*_ROUNDS_BETWEEN_READS, longest):
        for _ in range(rounds):
            before, alive = alive, ~none.index_add(0, worse, alive.index_select(0, better))
        if rounds == longest or torch.equal(before, alive):  # no chain is longer than its group
            break
    return alive.view(len(groups[0]), -1)


def _survivors_of_one(boxes: Tensor, threshold: float) -> Tensor:
    ones = torch.ones_like(boxes[:, 0])
    return torch.zeros_like(ones).scatter(0, nms(boxes, 1 / ones.cumsum(0), threshold), 1.0) > 0
