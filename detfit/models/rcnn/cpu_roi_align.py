"""RoIAlign as a weighted sum of rows, for CPUs.

torchvision's CPU kernel has one thread and visits one channel at a time, which makes its backward pass the slowest
operation after the convolutions. Here a pixel is a row of all its channels, and both passes are `embedding_bag`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def pyramid_roi_align(
    features: Sequence[Tensor],
    strides: Sequence[int],
    regions: Tensor,
    levels: Tensor,
    side: int,
    samples: int,
    aligned: bool,
) -> Tensor:
    """(R, C, side, side). `regions` are (R, 5): an image's number and a box inside it. `levels` picks the maps."""
    pixels = torch.cat([maps.permute(0, 2, 3, 1).flatten(0, 2) for maps in features])
    heights, widths = levels.new_tensor([maps.shape[2:] for maps in features]).unbind(dim=1)
    level_rows = len(features[0]) * heights * widths
    first_rows = (level_rows.cumsum(0) - level_rows)[levels] + regions[:, 0].long() * (heights * widths)[levels]

    boxes = regions[:, 1:] / regions.new_tensor(strides)[levels, None] - 0.5 * aligned
    extents = (boxes[:, 2:] - boxes[:, :2]).clamp(min=0 if aligned else 1)
    xs, x_weights = _neighbours(boxes[:, 0], extents[:, 0], widths[levels], side, samples)
    ys, y_weights = _neighbours(boxes[:, 1], extents[:, 1], heights[levels], side, samples)
    line_starts = first_rows[:, None, None] + ys * widths[levels, None, None]
    rows = line_starts[:, :, None, :, None] + xs[:, None, :, None, :]
    weights = y_weights[:, :, None, :, None] * x_weights[:, None, :, None, :]
    cells = _WeightedRows.apply(pixels, rows.flatten(3).flatten(0, 2), weights.flatten(3).flatten(0, 2))
    return cells.view(len(regions), side, side, pixels.shape[1]).permute(0, 3, 1, 2)


def _neighbours(starts: Tensor, extents: Tensor, lengths: Tensor, side: int, samples: int) -> tuple[Tensor, Tensor]:
    """Along one axis, (R, side, 2 * samples): the pixels around each cell's sample points, and their weights."""
    steps = ((torch.arange(side * samples, device=starts.device) + 0.5) / (side * samples)).view(side, samples)
    last = lengths[:, None, None] - 1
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
