"""The Lightning module. One loader item is one optimizer step, made by manual optimisation."""

import math
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.distributed import DistError

from detfit.config.schema import Config
from detfit.distributed import collectives, metrics
from detfit.distributed.activity import Activity
from detfit.distributed.failures import as_failure
from detfit.errors import DetfitError, first_line, is_out_of_memory
from detfit.inference.detect import detect
from detfit.loading.batches import RankBatch
from detfit.models.compiling import compilation
from detfit.models.detector import Detector
from detfit.models.norms import statistics_of, training_mode_without_statistics
from detfit.models.precision import autocast, require_exact_kernels
from detfit.runs.state import RunState
from detfit.structures.batches import Batch, Instances
from detfit.training.controller import RunController
from detfit.training.guards.out_of_memory import OutOfMemoryGuard
from detfit.training.optim.ema import Ema
from detfit.training.optim.freezing import freeze, hidden_from_autograd
from detfit.training.optim.gradients import SynchronisedBackward, adjust_loss_scale, exact_backward
from detfit.training.optim.optimizer import build_optimizer, set_lr
from detfit.training.optim.schedule import build_schedule
from detfit.training.step import StepResult, reduce_step


class DetectionModule(LightningModule):
    def __init__(
        self,
        model: Detector,
        config: Config,
        precision: str,
        total_steps: int,
        state: RunState,
        controller: RunController,
        memory: OutOfMemoryGuard,
        activity: Activity,
    ) -> None:
        """`model` is on its device. It is frozen here, before Lightning wraps the module in DDP.

        Of `state`, the module keeps the loss scale and the EMA's count.
        """
        super().__init__()
        self.automatic_optimization = False
        self.model, self.config, self.precision = model, config, precision
        self._total_steps, self._state, self._controller, self._memory = total_steps, state, controller, memory
        self._activity = activity
        self._schedule = build_schedule(config.optim)
        self._unfrozen_later = freeze(model, config.backbone)
        self._trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._ema = Ema(model, config.ema.decay) if config.ema.decay else None

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return build_optimizer(self.model, self.config.optim)

    def on_train_start(self) -> None:
        set_lr(self.trainer.optimizers[0], self._lr())
        exact = partial(exact_backward, self, self._trainable)
        self._backward = exact if self.config.exact else SynchronisedBackward(self, self._trainable)

    def training_step(self, item: RankBatch, batch_idx: int) -> dict[str, Any] | None:
        if not item.step_images and not item.failure:  # a resume that has only the end of its epoch left to do
            return None
        if self.config.exact:
            require_exact_kernels()
        self._activity.step = step = self.global_step + 1
        scale = self._state.loss_scale if self.precision == "16-mixed" else 1.0
        logged = metrics.take()
        while True:  # until no rank has run out of memory, and no gradient has overflowed
            metrics.put_back(logged)
            image_losses, failure, again = self._add_gradients(item, scale)
            gradients = [parameter.grad for parameter in self._trainable if parameter.grad is not None]
            own_loss = torch.stack([torch.zeros((), device=self.device), *(value for _, value in image_losses)]).sum()
            own_norm = nn.utils.get_total_norm(gradients).to(self.device) / scale
            own_flags = self._controller.flags(item) | {"failed": failure is not None, "again": again}
            loss, norm, flags = reduce_step(own_loss / max(1, item.step_images), own_norm, own_flags)
            if "failed" in flags:
                self._controller.abandon_step(self.trainer, flags, failure)
            overflowed = scale > 1 and math.isfinite(loss) and not math.isfinite(norm)
            if "again" in flags:
                torch.cuda.empty_cache()  # cuDNN, cuBLAS and NCCL cannot use what torch keeps for itself
            elif overflowed and not self.config.exact:
                scale /= 2  # where fp16 overflows depends on the ranks and passes, so skipping the step would too
            else:
                break
            self.zero_grad()
        skipped = not (math.isfinite(loss) and math.isfinite(norm))
        lr, diverged = self._lr(), skipped and not overflowed
        if self.precision == "16-mixed":
            adjust_loss_scale(self._state, scale, overflowed, diverged)
        self._update(gradients, norm, scale, skipped)
        result = StepResult(step, loss, norm, flags, lr, skipped, diverged, image_losses, item.unreadable)
        return {"loss": torch.tensor(loss), "result": result}

    def _add_gradients(
        self, item: RankBatch, scale: float
    ) -> tuple[list[tuple[int, Tensor]], DetfitError | None, bool]:
        """Each image's position and loss, what has ended this rank's part, and whether to try it in smaller passes."""
        frozen = self._unfrozen_later if self.current_epoch < (self.config.backbone.unfreeze_at or 0) else []
        image_losses: list[tuple[int, Tensor]] = []
        begun: list[Batch] = []

        def forward(batch: Batch) -> Tensor:
            self._activity.enter("forward pass")
            begun.append(batch)
            with hidden_from_autograd(frozen):
                losses = self._image_losses(batch, "train")
            image_losses.extend(zip(batch.positions, losses.detach(), strict=True))
            # Dividing by the whole step's images makes the sum over micro-batches and ranks their mean.
            return losses.sum() * (scale / item.step_images)

        try:
            # An epoch's short last step comes too seldom to repay its graphs.
            with self._compiled(item.step_images == self.config.batch_size):
                self._backward([partial(forward, batch) for batch in self._memory.passes(item, "train")])
        except Exception as error:
            if isinstance(error, torch.AcceleratorError) and not is_out_of_memory(error):
                raise  # the device can do nothing more, not even save
            if isinstance(error, DistError):
                raise  # the ranks can no longer agree on anything
            if not (begun and is_out_of_memory(error)):
                return [], as_failure(error, collectives.rank(), self._activity.phase), False
            return [], self._memory.shrink(begun[-1], "train", self._activity.step, first_line(error)), True
        for parameter in frozen:
            parameter.grad = None
        return image_losses, item.failure, False

    def _image_losses(self, batch: Batch, scope: str) -> Tensor:
        """(B,), the sum of the model's terms for each image."""
        torch.manual_seed(batch.seeds[0])  # for dropout and the like, which take no seed of their own
        with autocast(self.precision, self.device):
            terms = self.model.losses(batch.to(self.device))
        per_image = {name: term.float().expand(len(batch)) for name, term in terms.items()}
        total = torch.stack(list(per_image.values())).sum(dim=0)
        metrics.log(f"{scope}/loss", total, len(batch))
        for name, term in per_image.items():
            metrics.log(f"{scope}/loss_{name.removeprefix('loss_')}", term, len(batch))
        return total

    def _update(self, gradients: list[Tensor], norm: float, scale: float, skipped: bool) -> None:
        """A skipped step changes no weight, but still counts, so the data and the schedule move on."""
        self._activity.enter("optimizer step")
        optimizer = self.optimizers()
        assert isinstance(optimizer, torch.optim.Optimizer)
        if skipped:
            optimizer.zero_grad()
        elif (factor := min(1.0, (self.config.optim.clip_norm or math.inf) / (norm + 1e-6)) / scale) != 1:
            torch._foreach_mul_(gradients, factor)
        torch.manual_seed(self.config.seed + self.global_step)  # an optimiser's own draws must agree on all ranks
        optimizer.step()
        optimizer.zero_grad()
        set_lr(optimizer, self._lr())  # ahead of the next step, where `LearningRateMonitor` looks for it
        if not skipped and self._ema is not None:
            self._ema.update(self._state.ema_updates)
            self._state.ema_updates += 1

    def _compiled(self, wanted: bool) -> AbstractContextManager[None]:
        return compilation(wanted) if self.config.compile else nullcontext()

    def _lr(self) -> float:
        return self.config.optim.lr * float(self._schedule(self.global_step, self._total_steps))

    def validation_step(self, item: RankBatch, batch_idx: int) -> list[Instances]:  # type: ignore[override]
        logged = metrics.take()
        while True:
            metrics.put_back(logged)
            found: list[Instances] = []
            try:
                for batch in self._memory.passes(item, "val"):
                    found += self._validate(batch)
                return found
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                failure = self._memory.shrink(batch, "val", self.global_step, first_line(error))
            if failure:
                raise failure
            torch.cuda.empty_cache()

    def _validate(self, batch: Batch) -> list[Instances]:
        # Not compiled: each image has its own padded size here, and `eval` is to give the same numbers.
        with self._compiled(False):
            if self.config.validates_loss:
                with training_mode_without_statistics(self.model):
                    self._image_losses(batch, "val")
            return detect(self.model, RankBatch([batch]), self.precision, self.device)

    def on_validation_epoch_start(self) -> None:
        if self.model.live_batch_norm:  # each rank has its own, and rank 0's are those that get saved
            collectives.broadcast_in_place(statistics_of(self.model))
        if self._ema is not None:
            self._ema.swap()

    def on_validation_epoch_end(self) -> None:
        if self._ema is not None:
            self._ema.swap()

    def log(self, name: str, value: Any, *_: Any, batch_size: int | None = None, **__: Any) -> None:
        """For callbacks' `self.log`: the same as `detfit.log`, so that `sync_dist` cannot mix names up."""
        metrics.log(name, value, batch_size or 1)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["ema"] = self._ema.state_dict() if self._ema is not None else {}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # The loops' counters are in batches of the rank count that saved them. `seek` sets them from the step.
        checkpoint.pop("loops", None)
        # A time limit is for one start. With its old reading, a `Timer` would stop the resume at once.
        for callback_state in checkpoint.get("callbacks", {}).values():
            callback_state.pop("time_elapsed", None)
        if self._ema is not None:
            self._ema.load_state_dict(checkpoint["ema"])
