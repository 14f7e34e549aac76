"""Cutting regions out of feature maps and out of masks."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional as F

from detfit.models.detector import float32
from detfit.models.precision import takes_gpu_path
from detfit.models.rcnn.geometry import areas
from detfit.models.rcnn.roi_align import TorchvisionBackward, roi_align_rows
from detfit.structures.batches import BatchTruth, on_device

_STRIDE_PER_SIDE = 16 / 224  # the FPN paper reads a 224-pixel box at stride 16


class FeatureMaps:
    """A batch's pyramid. A place counts through one image's part of it, level by level and row by row."""

    def __init__(self, maps: Sequence[Tensor], strides: Sequence[int]) -> None:
        """`strides` are those of the first levels, from which regions are pooled."""
        self._maps, self._strides, self._device = maps, strides, maps[0].device

    def pool(self, images: Tensor, boxes: Tensor, side: int, samples: int, aligned: bool) -> Tensor:
        """(R, C, side, side) for (R, 4) boxes in their (R,) images, each from the level that suits its size."""
        levels = self.levels_for(boxes)
        places = self._levels[levels]
        places[:, 0] += images * self._pixels.shape[1]
        on_level = boxes / on_device(self._strides, self._device)[levels, None]
        pixels = self._pixels.flatten(0, 1)
        with float32(self._device):
            if not (takes_gpu_path(pixels) and pixels.requires_grad):
                return roi_align_rows(pixels, places, on_level, side, samples, aligned)
            regions = roi_align_rows(pixels.detach(), places, on_level, side, samples, aligned)
        sources = self._maps[: len(self._strides)]
        return TorchvisionBackward.apply(regions, images, boxes, levels, self._strides, samples, aligned, *sources)

    def levels_for(self, boxes: Tensor) -> Tensor:
        wanted = areas(boxes).sqrt() * _STRIDE_PER_SIDE
        levels = torch.zeros_like(wanted, dtype=torch.long)
        for stride in self._strides[1:]:
            levels = levels + (wanted >= stride - 1e-5).long()
        return levels

    def patches(self, images: Tensor, places: Tensor, radius: int) -> tuple[Tensor, Tensor]:
        """(R, C, side, side) pixels within `radius` of `places`, and (R, 1, side, side): which are inside their map."""
        levels = torch.bucketize(places, self._levels[1:, 0].contiguous(), right=True)
        start, height, width = self._levels[levels][:, :, None, None].unbind(dim=1)
        within, steps = places[:, None, None] - start, torch.arange(-radius, radius + 1, device=self._device)
        ys, xs = within // width + steps[:, None], within % width + steps
        inside = (ys >= 0) & (ys < height) & (xs >= 0) & (xs < width)
        rows = images[:, None, None] * self._pixels.shape[1] + (start + ys * width + xs) * inside
        return F.embedding(rows, self._pixels.flatten(0, 1)).permute(0, 3, 1, 2), inside[:, None]

    @cached_property
    def _pixels(self) -> Tensor:
        """(B, places, C), in float32 at least."""
        pixels = torch.cat([maps.permute(0, 2, 3, 1).flatten(1, 2) for maps in self._maps], dim=1)
        return pixels.to(torch.promote_types(pixels.dtype, torch.float32))

    @cached_property
    def _levels(self) -> Tensor:
        """(levels, 3): each one's first place, height and width."""
        shapes = [maps.shape[2:] for maps in self._maps]
        starts = accumulate((height * width for height, width in shapes), initial=0)
        return on_device([(start, *shape) for start, shape in zip(starts, shapes, strict=False)], self._device)


def mask_targets(truth: BatchTruth, images: Tensor, objects: Tensor, boxes: Tensor, side: int) -> Tensor:
    """(R, side, side): the masks of (R,) `objects` in their `images`, sampled bilinearly on a grid over `boxes`.

    Looks four pixels a point up in the masks' edges, so no mask is ever drawn.
    """
    assert truth.edges is not None
    steps = (torch.arange(side, device=boxes.device) + 0.5) / side
    heights, widths = on_device(truth.sizes, boxes.device)[images][:, :, None].unbind(dim=1)

    def neighbours(start: Tensor, end: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
        """(R, 2, side) pixels and their weights."""
        points = torch.minimum((start[:, None] + steps * (end - start)[:, None] - 0.5).clamp(min=0), last)
        low = points.long()
        beyond = points - low
        return torch.stack([low, torch.minimum(low + 1, last)], dim=1), torch.stack([1 - beyond, beyond], dim=1)

    rows, row_weights = neighbours(boxes[:, 1], boxes[:, 3], heights - 1)
    columns, column_weights = neighbours(boxes[:, 0], boxes[:, 2], widths - 1)
    first = (images * truth.labels.shape[1] + objects) * truth.spacing
    tops = first[:, None, None] + columns * heights[:, None]
    # A place is inside a mask if an odd number of edges are at or before it.
    inside = torch.searchsorted(truth.edges, tops[:, :, :, None, None] + rows[:, None, None], right=True) & 1
    return ((inside * row_weights[:, None, None]).sum(dim=3) * column_weights[..., None]).sum(dim=1).mT
