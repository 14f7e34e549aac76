"""Box voting (Gidaris and Komodakis, 2015): the boxes that NMS drops for a detection still say where it is."""

import torch
from torch import Tensor

from detfit.models.rcnn.geometry import pairwise_iou

_LEAST_IOU = 0.7  # a box that overlaps less is a poor guess, or on a neighbour
_OWN_WEIGHT = 1e-6  # so that a detection without voters stays where it is


def voted(boxes: Tensor, labels: Tensor, voters: Tensor, scores: Tensor) -> Tensor:
    """Each of (B, K, 4) `boxes` as a mean of (B, P, 4) `voters`, weighted by their (B, P, C) `scores` for its label.

    A weight also rises from nothing with the overlap, so a rounding error moves no box by a whole vote.
    """
    support = scores.mT.gather(1, labels[:, :, None].expand(-1, -1, scores.shape[1]))
    weights = (pairwise_iou(boxes, voters) - _LEAST_IOU) * support
    weights = torch.where(weights > 0, weights, 0)  # two empty boxes have an IoU of NaN
    # Not a matrix product, which autocast and TF32 would round by whole pixels.
    sums = torch.stack([(weights * side[:, None]).sum(dim=2) for side in voters.unbind(dim=2)], dim=2)
    return (sums + _OWN_WEIGHT * boxes) / (weights.sum(dim=2, keepdim=True) + _OWN_WEIGHT)
