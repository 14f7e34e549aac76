"""DDP assumes that the ranks hold the same weights, and never checks. This compares checksums."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from detfit.distributed import collectives
from detfit.errors import DetfitError
from detfit.messages import listing


def find_drift(parameters: Mapping[str, Tensor], step: int) -> DetfitError | None:
    """An error that names the parameters that differ between ranks, if any do. All ranks call this."""
    with collectives.counted("checksum of the weights"):
        own = {name: _checksum(parameter) for name, parameter in parameters.items()}
        by_rank = collectives.all_gather({name: int(checksum) for name, checksum in own.items()})
    shared = [name for name in parameters if all(name in sums for sums in by_rank)]
    apart = [name for name in shared if len({sums[name] for sums in by_rank}) > 1]
    if not apart:
        return None
    groups = defaultdict(list)
    for rank, sums in enumerate(by_rank):
        groups[tuple(sums[name] for name in apart)].append(rank)
    return DetfitError(
        f"The weights have drifted apart by step {step}: the ranks {listing(groups.values())} differ in "
        f"{listing(apart)}. Look for a model or callback that changes weights itself."
    )


def _checksum(parameter: Tensor) -> Tensor:
    """An integer sum of the bits has no rounding, and sees any changed value."""
    values = parameter.detach()
    return (torch.view_as_real(values) if values.is_complex() else values).float().view(torch.int32).sum()
