"""Cutting regions out of feature maps and out of masks."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import roi_align

from detfit.models.rcnn.cpu_roi_align import pyramid_roi_align
from detfit.models.rcnn.geometry import image_numbers

_STRIDE_PER_SIDE = 16 / 224  # the FPN paper reads a 224-pixel box at stride 16


def pool(
    features: Sequence[Tensor], strides: Sequence[int], boxes: list[Tensor], side: int, samples: int, aligned: bool
) -> Tensor:
    """(R, C, side, side) for all images' boxes, each from the pyramid level that suits its size."""
    joined = torch.cat(boxes)
    regions = torch.cat([image_numbers(boxes)[:, None].to(joined.dtype), joined], dim=1)
    wanted = ((joined[:, 2] - joined[:, 0]) * (joined[:, 3] - joined[:, 1])).sqrt() * _STRIDE_PER_SIDE
    levels = torch.zeros_like(wanted)
    for stride in strides[1:]:
        levels = levels + (wanted >= stride - 1e-5).to(wanted.dtype)
    if joined.is_cpu and not torch.jit.is_tracing():
        return pyramid_roi_align(features, strides, regions, levels.long(), side, samples, aligned)
    rows = [torch.nonzero(levels == level)[:, 0] for level in range(len(strides))]
    pooled = [
        roi_align(maps, regions[chosen], side, 1 / stride, sampling_ratio=samples, aligned=aligned)
        for maps, stride, chosen in zip(features, strides, rows, strict=True)
    ]
    return torch.cat(pooled)[torch.cat(rows).argsort()]


def patches_around(features: Sequence[Tensor], images: Tensor, places: Tensor, radius: int) -> tuple[Tensor, Tensor]:
    """(R, C, side, side) pixels within `radius` of `places`, and (R, 1, side, side): whether each is inside its map.

    A place counts through an image's pyramid, level by level and row by row.
    """
    pixels = torch.cat([maps.permute(0, 2, 3, 1).flatten(1, 2) for maps in features], dim=1)
    heights, widths = places.new_tensor([maps.shape[2:] for maps in features]).unbind(dim=1)
    ends = (heights * widths).cumsum(0)
    levels = torch.bucketize(places, ends, right=True)[:, None, None]
    height, width, start = heights[levels], widths[levels], (ends - heights * widths)[levels]
    within, steps = places[:, None, None] - start, torch.arange(-radius, radius + 1, device=places.device)
    ys, xs = within // width + steps[:, None], within % width + steps
    inside = (ys >= 0) & (ys < height) & (xs >= 0) & (xs < width)
    rows = images[:, None, None] * pixels.shape[1] + (start + ys * width + xs) * inside
    return F.embedding(rows, pixels.flatten(0, 1)).permute(0, 3, 1, 2), inside[:, None]


def mask_targets(masks: Tensor, objects: Tensor, boxes: Tensor, side: int) -> Tensor:
    """(R, side, side): `masks[objects[r]]` sampled bilinearly on a grid over `boxes[r]`.

    Reads four pixels a point from the uint8 masks, where torchvision first converts whole masks to float.
    """
    steps = (torch.arange(side, device=boxes.device) + 0.5) / side

    def neighbours(start: Tensor, end: Tensor, length: int) -> list[tuple[Tensor, Tensor]]:
        points = (start[:, None] + steps * (end - start)[:, None] - 0.5).clamp(0, length - 1)
        low = points.floor()
        return [(low.long(), 1 - (points - low)), ((low.long() + 1).clamp(max=length - 1), points - low)]

    result = boxes.new_zeros((len(boxes), side, side))
    for rows, row_weights in neighbours(boxes[:, 1], boxes[:, 3], masks.shape[1]):
        for columns, column_weights in neighbours(boxes[:, 0], boxes[:, 2], masks.shape[2]):
            pixels = masks[objects[:, None, None], rows[:, :, None], columns[:, None, :]]
            result += pixels * row_weights[:, :, None] * column_weights[:, None, :]
    return result
