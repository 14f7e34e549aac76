"""`SafeDDP`: a DDP strategy with detfit's guarantees, for any LightningModule.

A program that works under `DDPStrategy` gives either that result or one device's. Where a cure is not known to be
safe, stock's behaviour stays.
"""

from contextlib import nullcontext
from datetime import timedelta
from typing import TYPE_CHECKING, Any, cast

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from detfit.distributed import collectives
from detfit.distributed.counting import CountingMixin
from detfit.errors import UserError
from detfit.plugins import from_lightning, private, user_code
from detfit.plugins.gradients import ParameterUse
from detfit.plugins.loader import GlobalBatchLoader
from detfit.plugins.lockstep import Lockstep
from detfit.plugins.resume import SavedPosition
from detfit.plugins.saving import local_path, save_atomically
from detfit.plugins.shards import joined
from detfit.plugins.supervision import Supervision

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

_REPORT_SECONDS = 5  # for the watchdog to name a stuck rank before the process group gives up


class SafeDDPMixin(CountingMixin):
    """`Trainer(strategy=SafeDDP())`. docs/own-module.md says what it mends.

    Args:
        hang_seconds: How long a rank may make no progress before it is named and the job ends. By default, how long it
            may keep another rank waiting, which is just under `timeout`.
        pad_evaluation: Whether evaluation shards are evened out with repeated samples, as under stock DDP. By default
            they are only if the evaluation's hooks communicate.
        checksum_every_steps: How often the ranks' weights are compared. 0 is never.
        kwargs: As for `DDPStrategy`.
    """

    def __init__(
        self,
        hang_seconds: float | None = None,
        pad_evaluation: bool | None = None,
        checksum_every_steps: int = 200,
        **kwargs: Any,
    ) -> None:
        if hang_seconds is not None and not hang_seconds >= 1:
            raise UserError(f"hang_seconds={hang_seconds} is not valid. Give a number of seconds, at least 1.")
        if not checksum_every_steps >= 0:
            raise UserError(f"checksum_every_steps={checksum_every_steps} is not valid. Give a number, or 0 for never.")
        super().__init__(**kwargs)
        self._hang_seconds, self.pad_evaluation = hang_seconds, pad_evaluation
        self.checksum_every_steps = checksum_every_steps
        self._run: Lockstep | None = None  # between `setup_environment` and `teardown`
        if hang_seconds is not None:  # the process group must not give up before the watchdog has named the cause
            seconds = min(2 * hang_seconds, collectives.NO_TIMEOUT.total_seconds())
            private.raise_timeout(self, timedelta(seconds=seconds))

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register("safe_ddp", cls, description="DDP with detfit's guarantees", override=True)

    @property
    def hang_seconds(self) -> float:
        timeout = private.timeout(self).total_seconds()
        return self._hang_seconds or max(timeout - _REPORT_SECONDS, 0.9 * timeout)

    @property
    def _trainer(self) -> "Trainer":
        return cast("LightningModule", self.lightning_module).trainer

    # The start and the end of a fit, validate, test or predict.

    def setup_environment(self) -> None:
        super().setup_environment()
        # Only a trainer's run ends in `teardown`.
        is_in_run = self.lightning_module is not None and self._trainer.state.status == "running"
        if self._run is not None or not is_in_run or not dist.is_initialized():
            return
        host = self.cluster_environment.main_address  # type: ignore[union-attr]
        supervision = Supervision(host, self.hang_seconds, waits_only=self._hang_seconds is None)
        self._run = Lockstep(self._trainer, supervision, self.pad_evaluation, self.checksum_every_steps).__enter__()

    def on_exception(self, exception: BaseException) -> None:
        if self._run is not None:
            self._run.note_failure()
        super().on_exception(exception)

    def teardown(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.close()
        super().teardown()

    # Gradients.

    def configure_ddp(self) -> None:
        run = self._run
        group = collectives.second_group(private.timeout(self)) if run is not None and self._needs_group() else None
        with private.with_ddp_options(self, process_group=group) if group else nullcontext():
            super().configure_ddp()
        if run is not None and isinstance(self.model, DistributedDataParallel):
            if run.parameter_use is None:
                run.parameter_use = ParameterUse(self.model)
                run.callback(run.parameter_use.close)
            run.parameter_use.on_wrap(self.model)

    def _needs_group(self) -> bool:
        """Whether DDP's buckets need a process group of their own.

        A rank that did not use a parameter sends its bucket late, after a layer's own collectives in that pass, and
        one group would pair the two wrongly. On a GPU a group takes memory, so only a model with such a layer gets one.
        """
        given = {name for name, value in private.ddp_options(self).items() if value not in (None, False)}
        if given & {"process_group", "device_mesh", "find_unused_parameters", "static_graph"}:
            return False
        if self.root_device.type == "cpu":
            return True
        return collectives.count_ranks(user_code.communicates_in_training(self._trainer.lightning_module))[0] > 0

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        if self._run and self._run.parameter_use and self._run.parameter_use.needs_new_wrap():
            private.unwrap(self)
            self.configure_ddp()

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
        """As Lightning's, with the gradients complete before `on_after_backward` sees them."""
        if self._run is None or self._run.parameter_use is None:
            return super().backward(closure_loss, optimizer, *args, **kwargs)
        module, loader = self._trainer.lightning_module, private.training_loader(self._trainer)
        weight = loader.loss_weight if isinstance(loader, GlobalBatchLoader) else 1
        self._run.was_synchronised = bool(getattr(self.model, "require_backward_grad_sync", False))
        self.pre_backward(closure_loss)
        loss = self.precision_plugin.pre_backward(closure_loss, module)
        with collectives.counted("backward pass"), self._run.parameter_use.backward_pass(self._run.was_synchronised):
            self.precision_plugin.backward(loss if weight == 1 else loss * weight, module, optimizer, *args, **kwargs)
        loss = self.precision_plugin.post_backward(loss, module)
        self.post_backward(loss)
        return loss

    # Loaders and evaluation.

    def process_dataloader(self, dataloader: object) -> object:
        if self._run is None or not isinstance(dataloader, GlobalBatchLoader):
            return super().process_dataloader(dataloader)
        dataloader.seed, dataloader.is_weighted = collectives.broadcast(dataloader.seed), True
        return dataloader if self._trainer.training else self._run.shards.view_of(dataloader)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Any:
        """Shards differ in size, and torch gathers only equal shapes."""
        is_training = self._run is not None and self._trainer.training
        if dist.is_initialized() and group in (None, dist.group.WORLD) and not is_training:
            shapes = collectives.all_gather(tensor.shape)
            if len({shape.numel() for shape in shapes}) > 1:
                return joined(tensor, shapes)
        return super().all_gather(tensor, group, sync_grads)

    # Checkpoints.

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        is_stock = type(self.checkpoint_io) is from_lightning(self, "plugins.TorchCheckpointIO")
        if is_stock and storage_options is None and self.is_global_zero and (path := local_path(filepath)):
            save_atomically(checkpoint, path)
        else:
            super().save_checkpoint(checkpoint, filepath, storage_options)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = super().load_checkpoint(*args, **kwargs)
        if self._run is not None:
            self._run.saved_position = SavedPosition.take_from(checkpoint)
        return checkpoint
