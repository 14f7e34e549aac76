"""Evaluating every sample once, wherever the ranks can do without `DistributedSampler`'s padding.

The loaders stay Lightning's, and deal the samples as they do under stock DDP. Only the repeated samples at the end go.
"""

import warnings
from collections.abc import Callable, Iterator, Sized
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Self

import torch
from lightning_utilities.core.rank_zero import rank_zero_info
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from detfit.distributed import collectives
from detfit.errors import UserError
from detfit.patching import replaced
from detfit.plugins import from_lightning, private, user_code
from detfit.plugins.loader import GlobalBatchLoader
from detfit.plugins.private_metrics import states_kept

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class Shards(ExitStack):
    """Takes the padding out of the trainer's evaluations while it is entered.

    Args:
        padding: `SafeDDP`'s `pad_evaluation`.
        in_step: Whether all ranks go through an evaluation together.
    """

    def __init__(self, trainer: "Trainer", padding: bool | None, in_step: Callable[[], bool]) -> None:
        super().__init__()
        self._trainer, self._padding, self._in_step = trainer, padding, in_step
        self._idle: set[int] = set()  # the loaders in which this rank has only padding
        self._loaders: list[Any] = []
        self.samples_in_batch: int | None = None  # where the batch does not show it

    def __enter__(self) -> Self:
        self.enter_context(private.around_evaluations(self._trainer, self._unpadded, self._around_batch))
        self.enter_context(private.around_sampler_choice(self._trainer, self._choose_sampler))
        if self._trainer.predicting:
            self.enter_context(private.empty_loaders_allowed(self._trainer))
        return self

    def view_of(self, loader: GlobalBatchLoader) -> GlobalBatchLoader:
        if not self._trainer.predicting:
            return loader.for_evaluation("even")
        self.enter_context(private.predicting_without_batches(self._trainer))
        return loader.for_evaluation("none")

    def _choose_sampler(self, loader: DataLoader, stock: Callable[[], Any]) -> Any:
        rank, ranks, indices = collectives.rank(), collectives.ranks(), loader.sampler
        # Lightning does not pad predictions, and fails where that leaves a rank with none.
        if self._trainer.predicting and isinstance(indices, Sized) and 0 < len(indices) < ranks:
            self.enter_context(private.predicting_without_batches(self._trainer))
            return list(indices)[rank::ranks]
        with warnings.catch_warnings():
            if _has_plain_batches(loader) and not self._padding:  # if the padding stays, `_keeps_padding` says so
                warnings.filterwarnings("ignore", "Using `DistributedSampler` with the dataloaders")
            return stock()

    @contextmanager
    def _unpadded(self, loaders: list[Any]) -> Iterator[dict[int, int]]:
        self._loaders, self._idle, lengths = loaders, set(), {}
        padded = {position: loader for position, loader in enumerate(loaders) if self._is_padded(loader)}
        with ExitStack() as changes:
            if self._in_step() and collectives.count_ranks(bool(padded))[0] and not self._keeps_padding():
                for position, loader in padded.items():
                    if isinstance(loader, GlobalBatchLoader):
                        changes.enter_context(replaced(loader, padding="if empty"))
                    elif (sampler := _sampler(loader)).rank < (total := len(sampler.dataset)):
                        own = len(range(sampler.rank, total, sampler.num_replicas))
                        changes.enter_context(replaced(sampler, total_size=total, num_samples=own))
                    else:  # hooks expect a batch, so the repeated sample stays, with no weight
                        self._idle.add(position)
                    lengths[position] = len(loader)
            yield lengths

    def _is_padded(self, loader: Any) -> bool:
        """Whether `loader` repeats samples, in a way that is known well enough to undo."""
        if isinstance(loader, GlobalBatchLoader):
            return sum(map(len, loader.batch_sampler)) % collectives.ranks() > 0
        if not isinstance(loader, DataLoader) or not _has_plain_batches(loader):
            return False
        sampler = _sampler(loader)
        wrapper = from_lightning(self._trainer, "trainer.connectors.data_connector.DistributedSamplerWrapper")
        is_known = type(sampler) in (DistributedSampler, wrapper) and sampler.num_replicas == collectives.ranks()
        return is_known and sampler.total_size > len(sampler.dataset)

    def _keeps_padding(self) -> bool:
        """All ranks call this. They may have different callbacks."""
        if self._padding is None:
            stage = "test" if self._trainer.testing else "validation"
            reasons = collectives.all_gather(user_code.why_shards_must_be_even(self._trainer, stage))
            self._padding = any(reasons)
            if self._padding:
                rank_zero_info(
                    f"SafeDDP: some samples count twice, as under stock DDP, because {next(filter(None, reasons))}. If "
                    "that code copes with ranks that have different numbers of samples, set pad_evaluation=False."
                )
        return self._padding

    @contextmanager
    def _around_batch(self, position: int) -> Iterator[None]:
        loader = self._loaders[position] if position < len(self._loaders) else None
        if isinstance(loader, GlobalBatchLoader):
            self.samples_in_batch = loader.samples
        else:
            self.samples_in_batch = 0 if position in self._idle else None
        with states_kept(user_code.metrics_of(self._trainer)) if self.samples_in_batch == 0 else nullcontext():
            yield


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


def _has_plain_batches(loader: DataLoader) -> bool:
    """Another batch sampler may rely on the padding, and `drop_last` would drop other samples without it."""
    batches = loader.batch_sampler
    return batches is None or (type(batches) is BatchSampler and not batches.drop_last)


def _sampler(loader: Any) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler.sampler
