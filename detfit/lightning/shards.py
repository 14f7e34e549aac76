"""Sharing out a validation, test or prediction loader, with no sample twice."""

import copy
from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from detfit.distributed import collectives
from detfit.errors import UserError
from detfit.lightning import private
from detfit.lightning.loader import GlobalBatchLoader
from detfit.structures import even_share


def unpadded(loader: Any) -> Any:
    """This rank's part of a loader that has a `DistributedSampler`. Any other is the user's own way of sharing."""
    if isinstance(loader, GlobalBatchLoader):
        loader = loader.for_evaluation()
    elif isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        whole = _for_one_rank(private.without_index_record(getattr(loader, name)))
        if whole is not None:
            shard = private.with_index_record_like(getattr(loader, name), _Shard(whole, name == "batch_sampler"))
            loader = copy.copy(loader)
            vars(loader)[name] = shard  # a DataLoader refuses to have it set
    return _Empty(loader) if isinstance(loader, DataLoader | GlobalBatchLoader) and _has_no_batch(loader) else loader


def joined(tensor: torch.Tensor, shapes: list[torch.Size]) -> torch.Tensor:
    """All ranks' rows, as if one rank had them: the shape is (1, rows, ...). All ranks call this."""
    filled = [shape for shape in shapes if shape.numel()] or shapes[:1]
    if len({shape[1:] for shape in filled}) > 1 or not all(filled):
        raise UserError(
            f"all_gather got the shapes {[tuple(shape) for shape in shapes]} from the ranks. Only the first dimension "
            "may differ. Use torch.distributed.all_gather_object for these."
        )
    parts = collectives.all_gather(tensor.detach().cpu())
    return torch.cat([part for part in parts if part.numel()] or parts[:1])[None].to(tensor.device)


def _has_no_batch(loader: Any) -> bool:
    lengths = collectives.all_gather(len(loader) if isinstance(loader.dataset, Sized) else None)
    return lengths[collectives.rank()] == 0 and any(lengths)


def _for_one_rank(indices: Any) -> Any:
    """A sampler or batch sampler as it would be on one rank, or None if that is unknown."""
    sampler = indices if isinstance(indices, DistributedSampler) else getattr(indices, "sampler", None)
    if isinstance(sampler, DistributedSampler) and sampler.num_replicas == 1:  # as `SafeDDP` has Lightning make it
        return indices
    if type(sampler) is not DistributedSampler or type(indices) not in (DistributedSampler, BatchSampler):
        return None
    whole: DistributedSampler = DistributedSampler(sampler.dataset, 1, 0, sampler.shuffle, sampler.seed)
    return whole if indices is sampler else BatchSampler(whole, indices.batch_size, indices.drop_last)


class _Shard:
    """One stretch of the batches that a single device would get. Gathered rank by rank, they are in its order."""

    def __init__(self, whole: Any, is_batched: bool) -> None:
        self._whole, self._is_batched = whole, is_batched
        self.sampler = getattr(whole, "sampler", None)  # for `set_epoch`

    def __iter__(self) -> Iterator[Any]:
        return iter(self._own())

    def __len__(self) -> int:
        return len(self._own())

    def _own(self) -> list[Any]:
        items, rank, ranks = list(self._whole), collectives.rank(), collectives.ranks()
        if self._is_batched and len(items) < ranks:  # smaller batches leave fewer ranks with nothing
            indices = [index for batch in items for index in batch]
            return [batch] if (batch := [indices[n] for n in even_share(len(indices), rank, ranks)]) else []
        return [items[n] for n in even_share(len(items), rank, ranks)]


class _Empty:
    """Lightning would skip every hook on a rank without batches, so it gets one that no hook sees."""

    def __init__(self, loader: Any) -> None:
        self.dataset, self.batch_sampler = loader.dataset, getattr(loader, "batch_sampler", None)

    def __iter__(self) -> Iterator[object]:
        yield private.NO_BATCH

    def __len__(self) -> int:
        return 1
