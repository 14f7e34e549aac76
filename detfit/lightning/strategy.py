"""`SafeDDP`: a DDP strategy with detfit's guarantees, for any LightningModule."""

import math
import re
import signal
import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import cache, partial
from typing import Any, cast

import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.environments import ClusterEnvironment, LightningEnvironment
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from detfit.distributed import collectives, signals
from detfit.distributed.activity import Activity
from detfit.distributed.failures import end_hung_job
from detfit.distributed.lifelines import Lifelines
from detfit.distributed.network import choose_gloo_interface
from detfit.distributed.watchdog import Watchdog
from detfit.errors import StoppedError, UserError
from detfit.lightning import private
from detfit.lightning.counting import CountingDDP
from detfit.lightning.gradients import ParameterUse
from detfit.lightning.loader import GlobalBatchLoader
from detfit.lightning.private_metrics import MergedLog, gathered_states, states_kept
from detfit.lightning.resume import CHECKPOINT_KEY, SavedPosition, resume
from detfit.lightning.saving import AtomicCheckpointIO, save_last
from detfit.lightning.shards import joined, unpadded

_LONG_HOOKS = ("prepare_data", "setup", "configure_model", "save_checkpoint")


class SafeDDP(CountingDDP):
    """`Trainer(strategy=SafeDDP())`. docs/own-module.md says what it mends, and what it cannot.

    Args:
        hang_seconds: How long a rank may make no progress before it is named and the job ends.
        kwargs: As for `DDPStrategy`.
    """

    def __init__(self, hang_seconds: float = 600, **kwargs: Any) -> None:
        if not hang_seconds >= 1:
            raise UserError(f"hang_seconds={hang_seconds} is not valid. Give a number of seconds, at least 1.")
        if needless := [name for name in ("find_unused_parameters", "static_graph") if kwargs.get(name)]:
            raise UserError(f"SafeDDP deals with unused parameters itself. Remove {needless[0]}=True.")
        super().__init__(**kwargs)
        self.hang_seconds = hang_seconds
        # The process group must not give up before the watchdog has named the cause.
        patience = timedelta(seconds=min(2 * hang_seconds, collectives.NO_TIMEOUT.total_seconds()))
        private.raise_timeout(self, patience)
        self._until_teardown = ExitStack()
        self._has_failed = False
        self._lifelines: Lifelines | None = None
        self._saved_position: SavedPosition | None = None

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register("safe_ddp", cls, description="DDP with detfit's guarantees", override=True)

    @property
    def _trainer(self) -> Trainer:
        return cast(LightningModule, self.lightning_module).trainer

    # The start and the end of a fit, validate, test or predict.

    def setup_environment(self) -> None:
        super().setup_environment()
        trainer, hold = self._trainer, self._until_teardown.enter_context
        self._activity, self._has_failed, self._stop_signal, self._saved_position = Activity(), False, 0, None
        self._activity.enter("loading a batch, or between hooks")
        collectives.count_in(self._activity)
        # A connection of its own, because the process group's can block. torchrun's store outlives a restart.
        store = dist.PrefixStore(self.broadcast(uuid.uuid4().hex), private.default_store().clone())
        place = cast(ClusterEnvironment, self.cluster_environment).main_address, self.global_rank, self.world_size
        self._lifelines = hold(Lifelines(store, *place))
        choose_gloo_interface(store, *place)
        on_hang = partial(end_hung_job, store)
        hold(
            Watchdog(
                store, self.world_size, self.hang_seconds, on_hang, self.global_rank, self._activity, "hang_seconds"
            )
        )
        if type(self.checkpoint_io) is TorchCheckpointIO:
            self.checkpoint_io = AtomicCheckpointIO()
        self._log = hold(MergedLog(trainer, self._samples_in_batch))
        hold(private.around_hooks(trainer, self._around_hook))
        hold(private.uneven_evaluation(trainer))
        hold(gathered_states())
        if trainer.state.fn == "fit":
            hold(private.signals_left_alone(trainer))
            hold(signals.noted((signal.SIGTERM, signal.SIGUSR1), self._note_signal))
            hold(private.timed_validation_agreed(trainer, lambda is_due: collectives.count_ranks(is_due)[0] > 0))
            hold(private.around_fit_loop(trainer, self._before_fit, self._require_equal_batches, self._stop_if_asked))

    def setup(self, trainer: Trainer) -> None:
        self._parameter_use = ParameterUse(trainer.lightning_module)
        self._until_teardown.callback(self._parameter_use.close)
        super().setup(trainer)

    def on_exception(self, exception: BaseException) -> None:
        self._note_failure()
        super().on_exception(exception)

    def _note_failure(self) -> None:
        """From here on this rank takes the time that it needs to end, and those that have not failed end at once."""
        self._has_failed = True
        if self._lifelines is not None:
            self._lifelines.close(exit_code=1)

    def teardown(self) -> None:
        with self._until_teardown:
            if not self._has_failed:
                collectives.barrier()  # a rank that left early would look frozen to those that still work
        self._lifelines = None
        super().teardown()

    @contextmanager
    def _around_hook(self, action: str) -> Iterator[None]:
        """Every hook is progress, and is named if it hangs. After some, the ranks merge what they have logged."""
        name, hook = _hook_named(action)
        if hook == "on_exception":  # callbacks hear of it before the strategy does
            self._note_failure()
        with self._activity.during(name, long_call=hook in _LONG_HOOKS):
            if hook != "run_training_batch":
                yield
            else:
                with states_kept(self._trainer.lightning_module, self._samples_in_batch() == 0):
                    yield
                self._after_training_step()
        if action.startswith("[LightningModule]"):
            if hook == "on_train_batch_end":
                self._after_batch()
            elif hook.endswith("_epoch_end") and not self._trainer.predicting:
                self._log.merge(on_step=False)

    # Gradients.

    def configure_ddp(self) -> None:
        super().configure_ddp()
        self._parameter_use.on_wrap()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if math.isinf(self._trainer.num_training_batches):
            self._require_same_end(batch_idx)
        if self._parameter_use.needs_new_wrap():
            private.unwrap(self)
            self.configure_ddp()

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
        """As Lightning's, with the gradients complete before `on_after_backward` sees them."""
        module, loader = self._trainer.lightning_module, private.training_loader(self._trainer)
        weight = loader.loss_weight if isinstance(loader, GlobalBatchLoader) else 1
        synchronised = bool(getattr(self.model, "require_backward_grad_sync", False))
        self.pre_backward(closure_loss)
        loss = self.precision_plugin.pre_backward(closure_loss, module)
        with collectives.counted("backward pass"), self._parameter_use.backward_pass(synchronised):
            if loss.requires_grad:  # a constant is how some modules skip a batch
                self.precision_plugin.backward(
                    loss if weight == 1 else loss * weight, module, optimizer, *args, **kwargs
                )
        loss = self.precision_plugin.post_backward(loss, module)
        self.post_backward(loss)
        return loss

    # What the ranks agree on in each step.

    def _after_training_step(self) -> None:
        unused = self._log.merge(on_step=True, news=self._parameter_use.take_newly_unused())
        self._parameter_use.name_unused(set().union(*unused))

    def _after_batch(self) -> None:
        trainer = self._trainer
        by_rank = self._log.merge(on_step=True, news=(trainer.should_stop, self._activity.stop_signal))
        trainer.should_stop = any(should_stop for should_stop, _ in by_rank)
        self._stop_signal = min((number for _, number in by_rank if number), default=0)  # SIGUSR1, which requeues
        self._activity.step = trainer.global_step

    def _note_signal(self, number: int) -> None:
        self._activity.stop_signal = self._activity.stop_signal or number

    def _stop_if_asked(self, batches_done: int) -> None:
        """Between two batches, where everything that the first one set off is done."""
        trainer = self._trainer
        if not self._stop_signal or batches_done % trainer.accumulate_grad_batches:
            return
        rank_zero_info(f"SafeDDP: stopped by {signal.Signals(self._stop_signal).name}. {save_last(trainer)}")
        private.requeue_under_slurm(trainer, self._stop_signal)
        collectives.barrier()
        # Lightning's launcher kills rank 0, the user's own process, as soon as another rank exits with an error.
        is_child = isinstance(self.cluster_environment, LightningEnvironment) and self.local_rank > 0
        sys.exit(0 if is_child else StoppedError.exit_code)

    def _require_equal_batches(self) -> None:
        counts = collectives.all_gather(self._trainer.num_training_batches)
        if len(set(counts)) > 1:
            raise _unequal_batches(counts)

    def _require_same_end(self, batch_idx: int) -> None:
        """For a loader without a length. Lightning reads one batch ahead, so the last one is known."""
        is_last = self._trainer.is_last_batch
        if 0 < collectives.count_ranks(is_last)[0] < self.world_size:
            raise _unequal_batches(collectives.all_gather(f"{'' if is_last else 'more than '}{batch_idx + 1}"))

    # Loaders and evaluation.

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        """For evaluation, Lightning's sampler keeps all the data, and `process_dataloader` shares it out."""
        evaluates = self.lightning_module is not None and self._trainer.state.stage not in (None, "train")
        return {"num_replicas": 1, "rank": 0} if evaluates else super().distributed_sampler_kwargs

    def process_dataloader(self, dataloader: object) -> object:
        if isinstance(dataloader, GlobalBatchLoader):
            dataloader.seed, dataloader.is_weighted = collectives.broadcast(dataloader.seed), True
        return dataloader if self._trainer.training else unpadded(dataloader)

    def _samples_in_batch(self) -> int | None:
        """Known only from a `GlobalBatchLoader`."""
        loader = private.current_loader(self._trainer)
        return loader.samples if isinstance(loader, GlobalBatchLoader) else None

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Any:
        """Shards differ in size, and torch gathers only equal shapes."""
        if group in (None, dist.group.WORLD) and self._trainer.state.stage not in (None, "train"):
            shapes = collectives.all_gather(tensor.shape)
            if len(set(shapes)) > 1:
                return joined(tensor, shapes)
        return super().all_gather(tensor, group, sync_grads)

    def on_validation_start(self) -> None:
        if self.model is not self.lightning_module:
            with collectives.counted():
                private.broadcast_buffers(self)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        """Not through DDP, whose forward pass would broadcast buffers to ranks that may have no batch."""
        with self.precision_plugin.val_step_context():
            return self._trainer.lightning_module.validation_step(*args, **kwargs)

    # Checkpoints.

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if "loops" in checkpoint and self._trainer.train_dataloader is not None:
            checkpoint[CHECKPOINT_KEY] = {"epoch_batches": self._trainer.num_training_batches}
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        checkpoint = super().load_checkpoint(checkpoint_path, weights_only)
        self._saved_position = SavedPosition.take_from(checkpoint)
        return checkpoint

    def _before_fit(self) -> None:
        loaders = private.training_loaders(self._trainer)
        if len(loaders) > 1 and any(isinstance(loader, GlobalBatchLoader) for loader in loaders):
            raise UserError(
                "One loss cannot be weighted for several loaders. Give one GlobalBatchLoader a ConcatDataset."
            )
        self._require_equal_batches()
        if self._saved_position is not None:
            resume(self._trainer, self._saved_position)


@cache
def _hook_named(action: str) -> tuple[str, str]:
    """`[Callback]Timer{...}.on_fit_start` gives `Timer.on_fit_start` and `on_fit_start`."""
    name = re.sub(r"^\[\w+\]|\{.*\}", "", action)
    return name, name.rpartition(".")[2]


def _unequal_batches(counts: list[Any]) -> UserError:
    each = ", ".join(f"rank {rank} has {count}" for rank, count in enumerate(counts))
    return UserError(
        f"The ranks have different numbers of training batches, so DDP would wait for ever: {each}. Give every rank "
        "the same dataset, or set limit_train_batches to the smallest number."
    )
