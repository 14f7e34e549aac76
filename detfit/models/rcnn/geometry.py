"""Box coding, matching and sampling. Boxes are x1 y1 x2 y2, and everything here is float32.

All of a batch's images go at once, in padded tensors with masks beside them, so the host never waits for a size.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_LARGEST_LOG_SCALE = math.log(1000 / 16)
_KEY_RANGE = 2**31
_PAIRS_AT_ONCE = 2**23  # for each image; 32 MB a tensor, however many objects there are


class BoxCoder(NamedTuple):
    """A box as the shift of its centre and the logarithm of its scale, relative to a reference box."""

    shift_weight: float
    scale_weight: float

    def encode(self, boxes: Tensor, references: Tensor) -> Tensor:
        centres, sides = _centres_and_sides(boxes)
        reference_centres, reference_sides = _centres_and_sides(references)
        shift, scale = (centres - reference_centres) / reference_sides, torch.log(sides / reference_sides)
        return torch.cat([self.shift_weight * shift, self.scale_weight * scale], dim=-1)

    def decode(self, deltas: Tensor, references: Tensor) -> Tensor:
        deltas, (centres, sides) = deltas.float(), _centres_and_sides(references)
        centres = centres + deltas[..., :2] / self.shift_weight * sides
        sides = sides * torch.exp((deltas[..., 2:] / self.scale_weight).clamp(max=_LARGEST_LOG_SCALE))
        return torch.cat([centres - sides / 2, centres + sides / 2], dim=-1)


def _centres_and_sides(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]


def clip(boxes: Tensor, size: Tensor) -> Tensor:
    """`size` is (..., 2) height, width."""
    return torch.minimum(boxes.clamp(min=0), torch.stack([size[..., 1], size[..., 0]] * 2, dim=-1))


def has_area(boxes: Tensor, least_side: float) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0] >= least_side) & (boxes[..., 3] - boxes[..., 1] >= least_side)


def areas(boxes: Tensor) -> Tensor:
    x1, y1, x2, y2 = boxes.unbind(dim=-1)
    return (x2 - x1) * (y2 - y1)


def pairwise_iou(first: Tensor, second: Tensor) -> Tensor:
    """(B, M, N), of (B, M, 4) and (B or 1, N, 4) boxes. torchvision's `box_iou`, with fewer temporaries."""
    own, other = first[..., None].unbind(dim=2), second.mT.contiguous()[:, None].unbind(dim=2)

    def shared(low: int, high: int) -> Tensor:
        return torch.minimum(own[high], other[high]).sub_(torch.maximum(own[low], other[low])).clamp_(min=0)

    intersections = shared(0, 2).mul_(shared(1, 3))
    return intersections.div_((areas(first)[:, :, None] + areas(second)[:, None]).sub_(intersections))


class Matches(NamedTuple):
    """(B, N), for each candidate box. `truth` is the object that it overlaps most, or 0 if it overlaps none."""

    truth: Tensor
    positive: Tensor
    negative: Tensor


def match(truth: Tensor, candidates: Tensor, low: float, high: float, rescue: bool = False) -> Matches:
    """Positive from an IoU of `high`, negative under `low`. `rescue` also takes each object's best candidates.

    `truth` is (B, G, 4), padded with empty boxes, and `candidates` is (B or 1, N, 4).
    """
    best = truth.new_zeros(len(truth), candidates.shape[1])
    nearest, positive = best.long(), best.bool()
    at_once = max(1, _PAIRS_AT_ONCE // candidates.shape[1])
    for first in range(0, truth.shape[1], at_once):
        overlaps = pairwise_iou(truth[:, first : first + at_once], candidates)
        highest, objects = overlaps.max(dim=1)
        nearest, best = torch.where(highest > best, first + objects, nearest), torch.maximum(highest, best)
        if rescue:
            peaks = overlaps.amax(dim=2, keepdim=True)
            positive |= (overlaps == peaks.masked_fill(peaks == 0, -1)).amax(dim=1)
    positive |= best >= high
    return Matches(nearest, positive, (best < low) & ~positive)


class Chosen(NamedTuple):
    """(B, total). An image with too few candidates has rows at the end that are not `real`."""

    rows: Tensor
    real: Tensor
    positive: Tensor
    truth: Tensor


def sample(matches: Matches, identities: Tensor, seeds: Tensor, total: int, positive_share: float) -> Chosen:
    """Up to `total` random candidates of each image, the positives first.

    A candidate's priority is a hash of the image's seed and its own identity. Unlike `randperm` that is the same on
    every device, and a rounding error that adds or moves one candidate leaves the choice of the others alone.
    """
    priority = _hash(identities, seeds[:, None])

    def highest(eligible: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return torch.where(eligible, priority, -1).topk(min(count, priority.shape[1]))

    both = highest(matches.positive, int(total * positive_share)), highest(matches.negative, total)
    keys, rows = (torch.cat(parts, dim=1) for parts in zip(*both, strict=True))
    order = true_first(keys >= 0)[:, :total]
    rows, real = rows.gather(1, order), keys.gather(1, order) >= 0
    return Chosen(rows, real, matches.positive.gather(1, rows) & real, matches.truth.gather(1, rows))


def _hash(values: Tensor, seed: Tensor) -> Tensor:
    """Scramble into 0..2^31-1, one to one. No product leaves int64."""
    for multiplier in (0x2C1B3C6D, 0x297A2D39, 0x45D9F3B):
        values = ((values ^ seed) * multiplier) & (_KEY_RANGE - 1)
        values = values ^ (values >> 15)
    return values


class LossTerm(NamedTuple):
    """A loss before it is normalised: for each image, the (B,) sum over its samples and the count of those."""

    sums: Tensor
    counts: Tensor

    @classmethod
    def of(cls, values: Tensor, real: Tensor) -> "LossTerm":
        """`values` and `real` are (B, N): a loss for each row, and whether the row is a sample."""
        return cls(torch.where(real, values, 0).sum(dim=1), real.sum(dim=1))


def true_first(flags: Tensor) -> Tensor:
    """Along the last axis, the positions of the true flags and then of the others, each in their order."""
    return (~flags).byte().argsort(stable=True)


def take(boxes: Tensor, rows: Tensor) -> Tensor:
    """(B, M, 4): each image's (M,) `rows` of its (N, 4) `boxes`."""
    return boxes.gather(1, rows[:, :, None].expand(-1, -1, 4))


def image_numbers(rows: Tensor) -> Tensor:
    """For a flattened (B, N) tensor, the image that each value came from."""
    return torch.arange(rows.numel(), device=rows.device) // rows.shape[1]


def pick(values: Tensor, columns: Tensor) -> Tensor:
    """`values[r, columns[r]]` for every row."""
    return values[torch.arange(columns.shape[0], device=columns.device), columns]
