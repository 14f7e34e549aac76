"""What `SafeDDP` uses of the private API of Lightning's loops and of DDP. tests/lightning/ fails when it changes.

What changes the trainer is a context manager, and leaves it as it was.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch.distributed as dist

from detfit.patching import replaced

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[Any]:
    """`wrapper` gets the original method before its arguments."""
    return replaced(owner, **{name: partial(wrapper, getattr(owner, name))})


def set_received_sigterm(trainer: "Trainer", received: bool) -> None:
    trainer._signal_connector.received_sigterm = received


def requeue(trainer: "Trainer", signal_number: int) -> None:
    trainer._signal_connector._slurm_sigusr_handler_fn(signal_number, None)  # type: ignore[arg-type]


def around_hooks(
    trainer: "Trainer", context: Callable[[str], AbstractContextManager[None]]
) -> AbstractContextManager[Any]:
    """Lightning runs every hook inside `profiler.profile(name)`."""

    @contextmanager
    def profile(original: Any, action_name: str) -> Iterator[Any]:
        with context(action_name), original(action_name) as value:
            yield value

    return wrapped(trainer.profiler, "profile", profile)  # type: ignore[attr-defined]


@contextmanager
def around_fit_loop(
    trainer: "Trainer",
    before_fit: Callable[[], None],
    before_batch: Callable[[int], None],
    after_fit: Callable[[], None],
) -> Iterator[None]:
    """At all three the training loader is ready. `before_batch` gets the number of batches done in the epoch."""
    fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop

    def run(original: Any) -> None:
        fit_loop.setup_data()
        before_fit()
        original()
        after_fit()

    def advance(original: Any, fetcher: Any) -> None:
        before_batch(epoch_loop.batch_progress.current.completed)
        original(fetcher)

    with wrapped(fit_loop, "run", run), wrapped(epoch_loop, "advance", advance):
        yield


def timed_validation_agreed(trainer: "Trainer", on_any_rank: Callable[[bool], bool]) -> AbstractContextManager[Any]:
    """With a `val_check_interval` in time, each rank would go by its own clock."""
    if getattr(trainer, "_val_check_time_interval", None) is None:
        return nullcontext()
    return wrapped(trainer.fit_loop.epoch_loop, "_should_check_val_fx", lambda is_due, *own: on_any_rank(is_due(*own)))


def evaluation_loops(trainer: "Trainer") -> list[Any]:
    return [trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop]


@contextmanager
def around_evaluations(
    trainer: "Trainer",
    shortened: Callable[[list[Any]], AbstractContextManager[dict[int, int]]],
    around_batch: Callable[[int], AbstractContextManager[Any]],
) -> Iterator[None]:
    """`shortened` holds while loaders are read one after the other, and gives the new lengths of some, by position.

    `around_batch` gets the position of the batch's loader.
    """
    held = ExitStack()

    def reset(loop: Any, original: Any) -> None:
        held.close()
        if loop._combined_loader._mode == "sequential":
            lengths = held.enter_context(shortened(loop._combined_loader.flattened))
            limits = [min(limit, lengths.get(position, limit)) for position, limit in enumerate(loop._max_batches)]
            held.enter_context(replaced(loop, _max_batches=limits))
        original()

    def run(original: Any) -> Any:
        held.close()  # a resumed fit resets the loop without running it
        with held:
            return original()

    def step(original: Any, batch: Any, batch_idx: int, loader_idx: int, *more: Any) -> None:
        with around_batch(loader_idx):
            original(batch, batch_idx, loader_idx, *more)

    with ExitStack() as patches, held:
        for loop in evaluation_loops(trainer):
            patches.enter_context(wrapped(loop, "reset", partial(reset, loop)))
            patches.enter_context(wrapped(loop, "run", run))
            patches.enter_context(wrapped(loop, "_evaluation_step", step))
        yield


def around_sampler_choice(trainer: "Trainer", choose: Callable[[Any, Callable[[], Any]], Any]) -> Any:
    """`choose` gets a loader that is about to be shared out, and a function that gives Lightning's sampler for it."""
    connector = trainer._data_connector

    def resolve(original: Any, loader: Any, *arguments: Any, **options: Any) -> Any:
        stock = partial(original, loader, *arguments, **options)
        return choose(loader, stock) if connector._requires_distributed_sampler(loader) else stock()

    return wrapped(connector, "_resolve_sampler", resolve)


def empty_loaders_allowed(trainer: "Trainer") -> AbstractContextManager[Any]:
    return replaced(trainer.lightning_module, allow_zero_length_dataloader_with_multiple_devices=True)


def predicting_without_batches(trainer: "Trainer") -> AbstractContextManager[Any]:
    """Let a rank without samples run the hooks around the batches, as the others do."""
    return replaced(type(trainer.predict_loop), skip=False)


def all_ranks_evaluate_alike(trainer: "Trainer") -> bool:
    """False where a rank may have no batch from a loader, and so pass over the end of that loader."""
    owners = trainer.lightning_module, getattr(trainer, "datamodule", None)
    if any(getattr(owner, "allow_zero_length_dataloader_with_multiple_devices", False) for owner in owners):
        return False
    limits = trainer._evaluation_loop._max_batches
    return len(limits) == 1 or float("inf") not in limits


def training_loaders(trainer: "Trainer") -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def training_loader(trainer: "Trainer") -> Any:
    """The only one, also where it was given in a list or a dict. None if there are several."""
    loaders = training_loaders(trainer)
    return loaders[0] if len(loaders) == 1 else None


class SavedProgress(NamedTuple):
    epochs_begun: int
    epoch_batches: int | None  # None within the first epoch
    loader_states: list[dict[str, Any]]


def saved_progress(checkpoint: dict[str, Any]) -> SavedProgress | None:
    loop = (checkpoint.get("loops") or {}).get("fit_loop") or {}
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


def restart_at(trainer: "Trainer", epoch: int, batches_done: int) -> None:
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


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def timeout(strategy: Any) -> timedelta:
    """How long a collective may wait. A process group that exists already keeps its own limit."""
    given = strategy._timeout or dist.default_pg_timeout
    if not dist.is_initialized() or not strategy.parallel_devices:
        return given
    backend = dist.distributed_c10d._get_default_group()._get_backend(strategy.root_device)
    return getattr(getattr(backend, "options", None), "_timeout", given)


def raise_timeout(strategy: Any, least: timedelta) -> None:
    strategy._timeout = max(strategy._timeout or least, least)


def with_ddp_options(strategy: Any, **options: Any) -> AbstractContextManager[None]:
    return replaced(strategy, _ddp_kwargs=strategy._ddp_kwargs | options)


def ddp_options(strategy: Any) -> dict[str, Any]:
    return strategy._ddp_kwargs


def averages_models(strategy: Any) -> bool:
    """Whether the ranks' weights are meant to differ between two averagings, as in post-local SGD."""
    return strategy._model_averager is not None or any(hasattr(own, "averager") for own in strategy.optimizers)


def unwrap(strategy: Any) -> None:
    strategy.model._remove_autograd_hooks()
    strategy.model = strategy.lightning_module
    strategy._pl_static_graph_delay_done = False
