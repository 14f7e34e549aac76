"""The points of a run at which all ranks meet, and what they agree on there."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from lightning_utilities.core.rank_zero import rank_zero_warn
from torch.nn.parallel import DistributedDataParallel

from detfit.distributed import collectives
from detfit.distributed.activity import FINISHED, WAITING
from detfit.distributed.drift import find_drift
from detfit.errors import UserError
from detfit.plugins import from_lightning, private, user_code
from detfit.plugins.gradients import ParameterUse, managed_parameters
from detfit.plugins.loader import GlobalBatchLoader
from detfit.plugins.private_logs import MergedLog, Scope
from detfit.plugins.private_metrics import states_kept, uneven_states_gathered
from detfit.plugins.resume import SavedPosition, resume
from detfit.plugins.shards import Shards
from detfit.plugins.stopping import StopSignals
from detfit.plugins.supervision import Supervision, hook_named

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class _News(NamedTuple):
    """What a rank tells the others after a batch."""

    should_stop: bool
    signal: int
    is_last_batch: bool


class Lockstep(ExitStack):
    """Follows one fit, validate, test or predict through Lightning's hooks, while it is entered."""

    def __init__(
        self, trainer: "Trainer", supervision: Supervision, pad_evaluation: bool | None, checksum_every_steps: int
    ) -> None:
        super().__init__()
        self._trainer, self._supervision, self._checksum_every = trainer, supervision, checksum_every_steps
        self._log, self._signals = MergedLog(trainer, self._samples_in_batch), StopSignals(trainer)
        self.shards = Shards(trainer, pad_evaluation, self._are_in_step)
        self.parameter_use: ParameterUse | None = None
        self.saved_position: SavedPosition | None = None
        self.was_synchronised = True  # the latest backward pass
        self._epochs_align = True  # false once a rank has begun an epoch before the others
        self._agreed_signals: set[int] = set()
        self._batches = self._step = 0

    def __enter__(self) -> Self:
        trainer, hold = self._trainer, self.enter_context
        hold(self._supervision)
        hold(self._log).after_last_batch(self._after_last_batch)
        hold(self.shards)
        hold(uneven_states_gathered())
        hold(private.around_hooks(trainer, self._around_hook))
        if trainer.state.fn == "fit":
            hold(self._signals)
            hold(private.timed_validation_agreed(trainer, lambda is_due: collectives.count_ranks(is_due)[0] > 0))
            hold(private.around_fit_loop(trainer, self._before_fit, self._before_batch, self._after_fit))
        return self

    def note_failure(self) -> None:
        self._supervision.note_failure()
        self._log.close()  # reading the logs must not wait for other ranks now

    def _samples_in_batch(self) -> int | None:
        if not self._trainer.training:
            return self.shards.samples_in_batch
        loader = private.training_loader(self._trainer)
        return loader.samples if isinstance(loader, GlobalBatchLoader) else None

    @contextmanager
    def _around_hook(self, action: str) -> Iterator[None]:
        _, hook = hook_named(action)
        if hook == "on_exception":  # callbacks hear of it before the strategy does
            self.note_failure()
        is_idle = hook == "run_training_batch" and self._samples_in_batch() == 0
        kept = states_kept(user_code.metrics_of(self._trainer)) if is_idle else nullcontext()
        with self._supervision.during(action), kept:
            yield
        if hook == "run_training_batch":
            self._after_training_step()
        elif action.startswith("[LightningModule]"):
            if hook == "on_train_batch_end":
                self._after_batch()
            elif hook.endswith("_epoch_end") and self._are_in_step():
                self._log.compute_metrics()
                self._meet("epoch", phase=WAITING if self._trainer.state.fn == "fit" else FINISHED)

    def _meet(self, scope: Scope, news: Any = None, phase: str = WAITING) -> list[Any]:
        """`phase` is FINISHED where a rank would not wait under stock DDP, because it has no work left."""
        with self._supervision.activity.during(phase):
            return self._log.meet(scope, news)

    def _are_in_step(self) -> bool:
        trainer = self._trainer
        if not self._epochs_align or trainer.predicting:
            return False
        return trainer.training or private.all_ranks_evaluate_alike(trainer)

    def _after_last_batch(self) -> None:
        if self._are_in_step():
            self._meet("epoch")

    def _before_fit(self) -> None:
        trainer = self._trainer
        loaders = private.training_loaders(trainer)
        if len(loaders) > 1 and any(isinstance(loader, GlobalBatchLoader) for loader in loaders):
            raise UserError(
                "One loss cannot be weighted for several loaders. Give one GlobalBatchLoader a ConcatDataset."
            )
        if len(set(counts := collectives.all_gather(trainer.num_training_batches))) > 1:
            rank_zero_warn(f"SafeDDP: the ranks have different numbers of training batches: {_by_rank(counts)}.")
        if self.saved_position is not None:
            resume(trainer, self.saved_position)
            self.saved_position = None
        self._step = trainer.global_step

    def _before_batch(self, batches_done: int) -> None:
        """Everything that the previous batch set off is done."""
        is_accumulating = self._epochs_align and batches_done % self._trainer.accumulate_grad_batches
        if self._agreed_signals and not is_accumulating:
            self._signals.stop(self._agreed_signals)

    def _after_fit(self) -> None:
        if numbers := set(self._meet("step", self._signals.received, FINISHED)):
            self._signals.stop(numbers)

    def _after_training_step(self) -> None:
        use = self.parameter_use
        unused = self._meet("step", use and use.take_newly_unused())
        if use is not None:
            use.name_unused(set().union(*unused))

    def _after_batch(self) -> None:
        trainer = self._trainer
        is_last = trainer.is_last_batch or trainer.fit_loop.epoch_loop.batch_idx + 1 == trainer.num_training_batches
        own = _News(bool(trainer.should_stop), self._signals.received, is_last)
        heard = self._meet("step", own if any(own) else None)
        trainer.should_stop = any(news.should_stop for news in heard)
        self._agreed_signals = {news.signal for news in heard if news.signal}
        if self._epochs_align and 0 < sum(news.is_last_batch for news in heard) < collectives.ranks():
            self._part_ways(is_last)
        self._check_weights()
        self._supervision.activity.step = self._step = trainer.global_step

    def _part_ways(self, is_last: bool) -> None:
        """Some ranks end their epoch before the others. DDP survives that only if something else ends the fit."""
        trainer, self._epochs_align = self._trainer, False
        timer = from_lightning(trainer, "callbacks.Timer")
        has_time_limit = any(isinstance(own, timer) for own in trainer.callbacks)  # type: ignore[attr-defined]
        if trainer.max_steps > 0 or trainer.max_epochs == -1 or trainer.should_stop or has_time_limit:
            return
        done, count = trainer.fit_loop.epoch_loop.batch_idx + 1, trainer.num_training_batches
        counts = collectives.all_gather(done if is_last else f"more than {done}" if math.isinf(count) else count)
        raise UserError(
            "The ranks have different numbers of training batches, so DDP would wait for ever: "
            f"{_by_rank(counts)}. Give every rank the same dataset, or set limit_train_batches to the smallest number."
        )

    def _check_weights(self) -> None:
        """Counts batches, since the ranks' step counters may be what has drifted."""
        trainer, ddp = self._trainer, self._trainer.strategy.model
        if trainer.global_step != self._step and not self.was_synchronised:  # the ranks step alone on purpose
            self._checksum_every = 0
        self._batches += 1
        if not self._checksum_every or self._batches % (self._checksum_every * trainer.accumulate_grad_batches):
            return
        if isinstance(ddp, DistributedDataParallel) and not private.averages_models(trainer.strategy):
            trained = {name: own for name, own in managed_parameters(ddp).items() if own.requires_grad}
            if error := find_drift(trained, trainer.global_step):
                raise type(error)(f"{error} If the ranks are meant to differ, set checksum_every_steps=0.")


def _by_rank(counts: Sequence[object]) -> str:
    return ", ".join(f"rank {rank} has {count}" for rank, count in enumerate(counts))
