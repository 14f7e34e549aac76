"""RoIAlign as a weighted sum of rows: a pixel is a row of all its channels, and both passes are `embedding_bag`.

torchvision's takes one pyramid level a call, so the host would wait to learn which boxes go where. On CUDA its
backward pass is not deterministic either, unless it is compiled anew for each shape.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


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
