"""Box coding, matching and sampling. Boxes are x1 y1 x2 y2, and everything here is float32."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import box_iou

_LARGEST_LOG_SCALE = math.log(1000 / 16)
_KEY_RANGE = 2**31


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
    """`size` is (2,) height, width."""
    return torch.minimum(boxes.clamp(min=0), torch.stack([size[1], size[0], size[1], size[0]]))


def has_area(boxes: Tensor, least_side: float) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0] >= least_side) & (boxes[..., 3] - boxes[..., 1] >= least_side)


class Matches(NamedTuple):
    """For each candidate box. Without any truth, `truth` is all zeros and nothing is positive."""

    truth: Tensor
    positive: Tensor
    negative: Tensor


def match(truth: Tensor, candidates: Tensor, low: float, high: float, rescue: bool = False) -> Matches:
    """Positive from an IoU of `high`, negative under `low`. `rescue` also takes each object's best candidates."""
    if not len(truth):
        nothing = candidates.new_zeros(len(candidates), dtype=torch.bool)
        return Matches(nothing.long(), nothing, ~nothing)
    overlaps = box_iou(truth, candidates)
    best, nearest = overlaps.max(dim=0)
    positive = best >= high
    if rescue:
        positive |= ((overlaps == overlaps.amax(dim=1, keepdim=True)) & (overlaps > 0)).any(dim=0)
    return Matches(nearest, positive, (best < low) & ~positive)


def sample(matches: Matches, identities: Tensor, seed: int, total: int, positive_share: float) -> Tensor:
    """Up to `total` random candidates, the positives first.

    A candidate's priority is a hash of the image's seed and its own identity. Unlike `randperm` that is the same on
    every device, and a rounding error that adds or moves one candidate leaves the choice of the others alone.
    """
    priority = _hash(identities, seed)

    def highest(eligible: Tensor, count: int) -> Tensor:
        keys, chosen = torch.where(eligible, priority, -1).topk(min(count, len(priority)))
        return chosen[keys >= 0]

    positives = highest(matches.positive, int(total * positive_share))
    return torch.cat([positives, highest(matches.negative, total - len(positives))])


def _hash(values: Tensor, seed: int) -> Tensor:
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
    def of(cls, values: Tensor, images: Tensor, batch_size: int) -> "LossTerm":
        """`values` has one loss for each sample, and `images` says whose it is."""
        zeros = values.new_zeros(batch_size)
        return cls(zeros.index_add(0, images, values), zeros.index_add(0, images, torch.ones_like(values)))


def image_numbers(groups: list[Tensor]) -> Tensor:
    """For the rows of `torch.cat(groups)`, the group that each came from."""
    return torch.cat([group.new_full(group.shape[:1], n, dtype=torch.long) for n, group in enumerate(groups)])


def pick(values: Tensor, columns: Tensor) -> Tensor:
    """`values[r, columns[r]]` for every row."""
    return values[torch.arange(columns.shape[0], device=columns.device), columns]
