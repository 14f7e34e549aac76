"""RoIAlign over a whole pyramid, without the host waiting to learn which boxes go to which level.

The forward pass is a weighted sum of rows, where a pixel is a row of all its channels. The backward pass of that sum
is deterministic, but adds up each pixel's readers in turn, and a small object's pixels have thousands. So on a GPU,
unless the run is `exact`, torchvision's kernel takes its place and adds them all at once.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_OUTSIDE = -1e4  # a coordinate at which torchvision's kernel finds no pixel, at any stride


def roi_align_rows(pixels: Tensor, maps: Tensor, boxes: Tensor, side: int, samples: int, aligned: bool) -> Tensor:
    """(R, C, side, side), for (R, 4) boxes in their maps' pixels.

    `maps` is (R, 3): the row of `pixels` at which each box's map begins, and that map's height and width.
    """
    first_rows, heights, widths = maps[:, :, None, None].unbind(dim=1)
    boxes = boxes - 0.5 * aligned
    extents = (boxes[:, 2:] - boxes[:, :2]).clamp(min=0 if aligned else 1)
    xs, x_weights = _neighbours(boxes[:, 0], extents[:, 0], widths - 1, side, samples)
    ys, y_weights = _neighbours(boxes[:, 1], extents[:, 1], heights - 1, side, samples)
    rows = (first_rows + ys * widths)[:, :, None, :, None] + xs[:, None, :, None, :]
    weights = y_weights[:, :, None, :, None] * x_weights[:, None, :, None, :]
    cells = _WeightedRows.apply(pixels, rows.flatten(3).flatten(0, 2), weights.flatten(3).flatten(0, 2))
    return cells.view(len(boxes), side, side, pixels.shape[1]).permute(0, 3, 1, 2)


def _neighbours(starts: Tensor, extents: Tensor, last: Tensor, side: int, samples: int) -> tuple[Tensor, Tensor]:
    """Along one axis, (R, side, 2 * samples): the pixels around each cell's sample points, and their weights."""
    steps = ((torch.arange(side * samples, device=starts.device) + 0.5) / (side * samples)).view(side, samples)
    points = starts[:, None, None] + steps * extents[:, None, None]
    shares = (points <= last + 1) / samples  # a box that was widened to one pixel can reach past the map
    points = torch.minimum(points.clamp(min=0), last)
    below = points.long()
    beyond = (points - below) * shares
    return torch.cat([below, torch.minimum(below + 1, last)], 2), torch.cat([shares - beyond, beyond], 2)


class _WeightedRows(torch.autograd.Function):
    """`(table[rows] * weights[..., None]).sum(1)`. Sorted by row, the gradient is a sum of the same kind."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weights)
        ctx.table_rows = len(table)
        return F.embedding_bag(rows, table.detach(), mode="sum", per_sample_weights=weights)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        rows, weights = ctx.saved_tensors
        ascending, order = rows.flatten().sort(stable=True)
        offsets = torch.searchsorted(ascending, torch.arange(ctx.table_rows, device=rows.device))
        readers, weights = order // rows.shape[1], weights.flatten()[order]
        summed = F.embedding_bag(readers, gradient.contiguous(), offsets, mode="sum", per_sample_weights=weights)
        return summed, None, None


class TorchvisionBackward(torch.autograd.Function):
    """Joins regions that were `pooled` without a gradient to the `maps` that they came from."""

    @staticmethod
    def forward(
        ctx: Any,
        pooled: Tensor,
        images: Tensor,
        boxes: Tensor,
        levels: Tensor,
        strides: Sequence[int],
        samples: int,
        aligned: bool,
        *maps: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(images, boxes, levels)
        ctx.settings = strides, samples, aligned, [item.shape for item in maps]
        return pooled

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (images, boxes, levels), (strides, samples, aligned, shapes) = ctx.saved_tensors, ctx.settings
        # The kernel takes one level a call. Each call gets all boxes, with those of other levels outside the map.
        elsewhere = levels != torch.arange(len(strides), device=levels.device)[:, None]
        boxes = boxes.masked_fill(elsewhere[:, :, None], _OUTSIDE)
        regions = torch.cat([images[:, None].expand(len(strides), -1, 1), boxes], dim=2)
        gradient, cells = gradient.contiguous(), gradient.shape[2:]
        # A private operator, since the public one would run its forward pass too. tests/models/test_rcnn.py holds it.
        by_level = [
            torch.ops.torchvision._roi_align_backward(gradient, own, 1 / stride, *cells, *shape, samples, aligned)
            for own, stride, shape in zip(regions, strides, shapes, strict=True)
        ]
        return None, None, None, None, None, None, None, *by_level
