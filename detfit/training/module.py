"""The Lightning module. One loader item is one optimizer step, made by manual optimisation."""

import math
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from detfit.data.batches import Share
from detfit.distributed import metrics
from detfit.distributed.activity import activity
from detfit.errors import DetfitError
from detfit.evaluation.result import Evaluation
from detfit.models.detector import Detector
from detfit.structures import Batch
from detfit.training.agreement import Agreement, StepOutcome, Votes, agree
from detfit.training.checkpoints import describe
from detfit.training.ema import Ema
from detfit.training.freezing import freeze, hidden_from_autograd
from detfit.training.gradients import exact_backward, synchronised_backward
from detfit.training.job import Job
from detfit.training.optimizer import build_optimizer, lr_factor, set_lr
from detfit.training.out_of_memory import explained
from detfit.training.precision import adjust_loss_scale, autocast
from detfit.training.recorder import show_to_callbacks
from detfit.training.validation import Validation


class DetectionModule(LightningModule):
    def __init__(self, job: Job, model: Detector, precision: str) -> None:
        """`model` is on its device. It is frozen here, before Lightning wraps the module in DDP."""
        super().__init__()
        self.automatic_optimization = False
        self.job, self.config, self.state, self.precision = job, job.config, job.state, precision
        self.model = model
        self.thawing = freeze(model, job.config)
        self.trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.ema = Ema(model, job.config.ema.decay) if job.config.ema.decay else None
        self.votes = Votes()
        self.outcome: StepOutcome | None = None
        self.figures: dict[str, float] | None = None  # of this epoch's validation
        self.abandoned_by = 0
        self.evaluation: Evaluation | None = None  # on rank 0
        self.abort: DetfitError | None = None  # set on all ranks together; the run is saved and then this is raised

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return build_optimizer(self.model, self.config.optim)

    def training_step(self, share: Share, batch_idx: int) -> Tensor | None:
        self.outcome = None
        if not share.step_images:  # a resume that has only the end of its epoch left to do
            return None
        scale = self.state.loss_scale if self.precision == "16-mixed" else 1.0
        still_frozen = self.thawing if self.current_epoch < (self.config.backbone.unfreeze_at or 0) else []
        image_losses: list[tuple[int, Tensor]] = []

        def forward(batch: Batch) -> Tensor:
            losses = self._image_losses(batch, still_frozen)
            image_losses.extend(zip(batch.positions, losses.detach(), strict=True))
            # Dividing by the whole step's images makes the sum over micro-batches and ranks their mean.
            return losses.sum() * (scale / share.step_images)

        backward = exact_backward if self.config.exact else synchronised_backward
        with explained(self.job, self.global_step + 1, share):
            backward(self, [partial(forward, batch) for batch in share.batches], self.trainable)
        for parameter in still_frozen:
            parameter.grad = None
        gradients = [parameter.grad for parameter in self.trainable if parameter.grad is not None]

        self.votes.report_unreadable = bool(share.unreadable)
        loss = (
            torch.stack([torch.zeros((), device=self.device), *(value for _, value in image_losses)]).sum()
            / share.step_images
        )
        agreement = agree(loss, nn.utils.get_total_norm(gradients) / scale, self.votes)
        overflowed = scale > 1 and math.isfinite(agreement.loss) and not agreement.finite
        if self.precision == "16-mixed":
            adjust_loss_scale(self.state, overflowed)
        lr = self._update(agreement, gradients, scale)
        self.outcome = StepOutcome(agreement, lr, not agreement.finite and not overflowed, image_losses)
        self.votes = Votes()
        return torch.tensor(agreement.loss)

    def _image_losses(self, batch: Batch, still_frozen: list[nn.Parameter]) -> Tensor:
        """(B,), the sum of the model's terms for each image."""
        activity.enter("forward pass")
        torch.manual_seed(batch.seeds[0])  # for dropout and the like, which take no seed of their own
        with autocast(self.precision, self.device), hidden_from_autograd(still_frozen):
            terms = self.model.losses(batch.to(self.device))
        per_image = {name: term.float().expand(len(batch)) for name, term in terms.items()}
        total = torch.stack(list(per_image.values())).sum(dim=0)
        metrics.log("train/loss", total, len(batch))
        for name, term in per_image.items():
            metrics.log(f"train/loss_{name.removeprefix('loss_')}", term, len(batch))
        return total

    def _update(self, agreement: Agreement, gradients: list[Tensor], scale: float) -> float:
        """A step that is not finite changes no weight, but still counts, so the data and the schedule move on."""
        activity.enter("optimizer step")
        settings, optimizer = self.config.optim, self.optimizers()
        assert isinstance(optimizer, torch.optim.Optimizer)
        lr = settings.lr * lr_factor(settings, self.global_step, self.job.timeline.total_steps)
        set_lr(optimizer, lr)
        if not agreement.finite:
            optimizer.zero_grad()
        elif (factor := min(1.0, (settings.clip_norm or math.inf) / (agreement.gradient_norm + 1e-6)) / scale) != 1:
            torch._foreach_mul_(gradients, factor)
        optimizer.step()
        optimizer.zero_grad()
        if agreement.finite and self.ema is not None:
            self.ema.update(self.state.ema_updates)
            self.state.ema_updates += 1
        return lr

    def on_validation_epoch_start(self) -> None:
        job = self.job
        self._validation = Validation(job.dataset, "val", self.config, job.blueprint, self.precision)
        if self.ema is not None:
            self.ema.swap()

    def validation_step(self, share: Share, batch_idx: int) -> None:
        with explained(self.job, self.global_step, share, "val"):
            self._validation.add(self.model, share, self.device)

    def on_validation_epoch_end(self) -> None:
        if self.ema is not None:
            self.ema.swap()
        self.figures, self.abandoned_by, self.evaluation = self._validation.finish()
        show_to_callbacks(self.trainer, self.figures or {})
        del self._validation

    def log(self, name: str, value: Any, *_: Any, batch_size: int | None = None, **__: Any) -> None:
        """For callbacks' `self.log`: the same as `detfit.log`, so that `sync_dist` cannot mix names up."""
        metrics.log(name, value, batch_size or 1)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["detfit"] = describe(self.job, self.state)
        checkpoint["ema"] = self.ema.state_dict() if self.ema is not None else {}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # The loops' counters are in batches of the rank count that saved them. `seek` sets them from the step.
        checkpoint.pop("loops", None)
        if self.ema is not None:
            self.ema.load_state_dict(checkpoint["ema"])
