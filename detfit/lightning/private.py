"""Every use of the private API of Lightning's loops and of DDP. tests/lightning/ fails when one of them changes.

What changes the trainer is a context manager, and leaves it as it was.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.loops import evaluation_loop, prediction_loop
from lightning.pytorch.overrides.distributed import _IndexBatchSamplerWrapper
from lightning.pytorch.plugins.environments import SLURMEnvironment
from torch.nn.parallel import DistributedDataParallel

NO_BATCH = object()


def _wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[Any]:
    """`wrapper` gets the original method before its arguments."""
    original = getattr(owner, name)
    return patch.object(owner, name, lambda *arguments: wrapper(original, *arguments))


@contextmanager
def signals_left_alone(trainer: Trainer) -> Iterator[None]:
    """Switch off Lightning's SIGTERM handling.

    Its handler broadcasts from wherever the signal lands, which deadlocks against the collective in progress, and it
    polls for the signal with one more broadcast and host read before every step.
    """
    with (
        patch.object(trainer._signal_connector, "register_signal_handlers", lambda: None),
        patch.object(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda: None),
    ):
        yield


def requeue_under_slurm(trainer: Trainer, signal_number: int) -> None:
    """What Lightning's handler would have done, now that all ranks are between two steps."""
    slurm = getattr(trainer.strategy, "cluster_environment", None)
    if isinstance(slurm, SLURMEnvironment) and slurm.auto_requeue and signal_number == slurm.requeue_signal:
        trainer._signal_connector._slurm_sigusr_handler_fn(signal_number, None)  # type: ignore[arg-type]


def around_hooks(
    trainer: Trainer, context: Callable[[str], AbstractContextManager[None]]
) -> AbstractContextManager[Any]:
    """Lightning runs every hook inside `profiler.profile(name)`."""

    @contextmanager
    def profile(original: Any, action: str) -> Iterator[Any]:
        with context(action), original(action) as value:
            yield value

    return _wrapped(trainer.profiler, "profile", profile)  # type: ignore[attr-defined]


@contextmanager
def around_fit_loop(
    trainer: Trainer,
    before_fit: Callable[[], None],
    before_epoch: Callable[[], None],
    before_batch: Callable[[int], None],
) -> Iterator[None]:
    """At all three the training loader is ready. `before_batch` gets the number of batches done in the epoch."""
    fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop

    def run(original: Any) -> None:
        fit_loop.setup_data()
        before_fit()
        original()

    def run_epoch(original: Any, fetcher: Any) -> None:
        before_epoch()
        original(fetcher)

    def advance(original: Any, fetcher: Any) -> None:
        before_batch(epoch_loop.batch_progress.current.completed)
        original(fetcher)

    with (
        _wrapped(fit_loop, "run", run),
        _wrapped(epoch_loop, "run", run_epoch),
        _wrapped(epoch_loop, "advance", advance),
        # Lightning would raise on the rank without batches alone, before the ranks have compared their counts.
        patch.object(trainer.lightning_module, "allow_zero_length_dataloader_with_multiple_devices", True),
    ):
        yield


def timed_validation_agreed(trainer: Trainer, on_any_rank: Callable[[bool], bool]) -> AbstractContextManager[Any]:
    """With a `val_check_interval` in time, each rank would go by its own clock."""

    def is_due(original: Any, fetcher: Any) -> bool:
        is_timed = trainer._val_check_time_interval is not None  # type: ignore[attr-defined]
        return on_any_rank(original(fetcher)) if is_timed else original(fetcher)

    return _wrapped(trainer.fit_loop.epoch_loop, "_should_check_val_fx", is_due)


@contextmanager
def uneven_evaluation(trainer: Trainer) -> Iterator[None]:
    """The evaluation loops pass over `NO_BATCH` without calling a hook, and a fraction of a shard is never nothing."""

    def limited(original: Any, stage: Any, length: float, limit: float) -> Any:
        return original(stage, length, 1 if isinstance(limit, float) and 0 < length * limit < 1 else limit)

    def step(original: Any, batch: Any, batch_idx: int, loader_idx: int, *more: Any) -> None:
        if batch is not NO_BATCH:
            original(batch, batch_idx, loader_idx, *more)
        elif not trainer.predicting:  # logged values are kept by loader
            several = trainer._evaluation_loop.num_dataloaders > 1
            trainer._logger_connector.on_batch_start(None, loader_idx if several else None)

    with ExitStack() as patches:
        for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
            patches.enter_context(_wrapped(loop, "_evaluation_step", step))
        patches.enter_context(_wrapped(trainer.predict_loop, "_predict_step", step))
        for module in (evaluation_loop, prediction_loop):
            patches.enter_context(_wrapped(module, "_parse_num_batches", limited))
        yield


def training_loaders(trainer: Trainer) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def training_loader(trainer: Trainer) -> Any:
    """The only one, also where it was given in a list or a dict. None if there are several."""
    loaders = training_loaders(trainer)
    return loaders[0] if len(loaders) == 1 else None


def current_loader(trainer: Trainer) -> Any:
    """The loader of the batch in hand."""
    if trainer.training:
        return training_loader(trainer)
    combined, results = trainer._evaluation_loop._combined_loader, trainer._results
    return combined.flattened[results.dataloader_idx or 0] if combined is not None and results is not None else None


def without_index_record(batch_sampler: Any) -> Any:
    """For `predict`, Lightning wraps the batch sampler, to tell a `BasePredictionWriter` the indices."""
    return batch_sampler._batch_sampler if isinstance(batch_sampler, _IndexBatchSamplerWrapper) else batch_sampler


def with_index_record_like(original: Any, batch_sampler: Any) -> Any:
    return (
        _IndexBatchSamplerWrapper(batch_sampler) if isinstance(original, _IndexBatchSamplerWrapper) else batch_sampler
    )


class SavedProgress(NamedTuple):
    epochs_begun: int
    epoch_batches: int | None  # None within the first epoch
    loader_states: list[dict[str, Any]]


def saved_progress(checkpoint: dict[str, Any]) -> SavedProgress | None:
    loop = checkpoint.get("loops", {}).get("fit_loop", {})
    if not (batches := loop.get("epoch_loop.batch_progress")) or not batches["total"]["processed"]:
        return None
    epochs, total, current = (
        loop["epoch_progress"]["total"]["ready"],
        *(batches[k]["processed"] for k in ("total", "current")),
    )
    epoch_batches = (
        current if batches["is_last_batch"] else round((total - current) / (epochs - 1)) if epochs > 1 else None
    )
    return SavedProgress(epochs, epoch_batches, loop["state_dict"].get("combined_loader", []))


def restart_at(trainer: Trainer, epoch: int, batches_done: int) -> None:
    """In place of the position that Lightning has restored. `global_step` stays."""
    fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    for loop in (fit_loop, epoch_loop, epoch_loop.val_loop):
        loop.on_iteration_done()  # which ends the restart
    batches: Any = epoch_loop.batch_progress
    processed = batches.total.processed
    for progress, count in ((fit_loop.epoch_progress, epoch), (batches, processed)):
        progress.reset()
        progress.increment_by(count)
    epoch_loop._batches_that_stepped = trainer.global_step if trainer.accumulate_grad_batches > 1 else processed
    reset = epoch_loop.reset

    def reset_once() -> None:
        del epoch_loop.reset
        reset()
        batches.current.increment_by(batches_done)

    epoch_loop.reset = reset_once  # type: ignore[method-assign]


def seek(trainer: Trainer, step: int, epoch: int) -> None:
    """Make `global_step` and `current_epoch` start from these values. Lightning offers no setter for either."""
    trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = step
    trainer.fit_loop.epoch_loop._batches_that_stepped = step  # the step that callbacks give to loggers
    trainer.fit_loop.epoch_progress.increment_by(epoch)


def validation_on_request_only(trainer: Trainer) -> AbstractContextManager[Any]:
    """Lightning's own schedule cannot add the last epoch to every Nth, or leave a validation out for a signal."""
    return patch.object(trainer.fit_loop.epoch_loop, "_should_check_val_fx", lambda data_fetcher: False)


def run_validation_loop(trainer: Trainer) -> None:
    """As the training loop does it, but in inference mode, which Lightning keeps for `validate` on NCCL."""
    trainer.validating, position = True, trainer._logger_connector._first_loop_iter
    with torch.inference_mode():
        trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training, trainer._logger_connector._first_loop_iter = True, position


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def raise_timeout(strategy: Any, least: timedelta) -> None:
    strategy._timeout = max(strategy._timeout or least, least)


def wrap(strategy: Any) -> None:
    """As `configure_ddp`, but on the current CUDA stream.

    Lightning builds DDP on a side stream, and the nodes that accumulate gradients stay there. Each backward pass then
    has the streams wait for each other at every parameter, and torch warns of it.
    """
    device_ids = strategy.determine_ddp_device_ids()
    strategy.model = DistributedDataParallel(strategy.model, device_ids=device_ids, **strategy._ddp_kwargs)
    strategy._register_ddp_hooks()


def unwrap(strategy: Any) -> None:
    strategy.model._remove_autograd_hooks()
    strategy.model = strategy.lightning_module


def broadcast_buffers(strategy: Any) -> None:
    """Rank 0's, as DDP's first forward pass after a step would."""
    if strategy.model.will_sync_module_buffers():
        strategy.model._sync_buffers()
