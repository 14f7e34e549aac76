"""The library's own losses, made local and float32. Every use of its private parts is here, and the contract tests
fail when one of them changes.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers.loss import loss_for_object_detection, loss_lw_detr, loss_rf_detr, loss_rt_detr

from detfit.models.detector import as_float32, float32
from detfit.patching import replaced

_CLASS_LOSSES = (
    (loss_for_object_detection.ImageLoss, "loss_labels"),
    (loss_rt_detr.RTDetrLoss, "loss_labels_vfl"),
    (loss_lw_detr.LwDetrImageLoss, "loss_labels"),
)
_NEVER = -60.0  # a logit whose probability adds nothing to a loss, and still has a logarithm in float32


def local_float32(loss_function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a network's `loss_function`."""
    mask_losses = loss_rf_detr.RfDetrImageLoss.loss_masks

    def scalar_mask_losses(
        criterion: Any, outputs: Any, targets: Any, matches: Any, box_count: float
    ) -> dict[str, Tensor]:
        """Objects without a mask are left out. With no objects the library returns empty tensors, not zeros."""
        drawn = [target["masks"].flatten(1).any(dim=1).bool().cpu() for target in targets]
        kept = [
            (queries[own[objects]], objects[own[objects]])
            for own, (queries, objects) in zip(drawn, matches, strict=True)
        ]
        touch = 0 * outputs["pred_masks"].sum()
        losses = mask_losses(criterion, outputs, targets, kept, box_count)
        return {name: value.sum() + touch for name, value in losses.items()}

    def wrapped(logits: Tensor, labels: Any, device: torch.device, boxes: Tensor, *more: Any, **named: Any) -> Any:
        if not (boxes.isfinite().all() & logits.isfinite().all()):  # the matcher would raise, on this rank alone
            return (logits.sum() + boxes.sum()).float() * torch.nan, {}, None
        with ExitStack() as patched, float32(device):
            # These average the box count over the ranks, which changes the loss and hangs on an idle rank.
            patched.enter_context(replaced(loss_for_object_detection, is_accelerate_available=lambda: False))
            for module in (loss_lw_detr, loss_rf_detr):
                patched.enter_context(replaced(module, _is_torch_distributed_initialized=lambda: False))
            patched.enter_context(replaced(loss_rf_detr.RfDetrImageLoss, loss_masks=scalar_mask_losses))
            for criterion, name in _CLASS_LOSSES if "unlabelled" in labels[0] else ():
                patched.enter_context(replaced(criterion, **{name: _ignoring_unlabelled(getattr(criterion, name))}))
            return loss_function(logits.float(), labels, device, boxes.float(), *as_float32(more), **as_float32(named))

    return wrapped


def _ignoring_unlabelled(class_loss: Callable[..., Any]) -> Callable[..., Any]:
    """A query that matches no object may show any class that its image has no labels for, so those get no loss."""

    def wrapped(criterion: Any, outputs: Any, targets: Any, matches: Any, box_count: float) -> dict[str, Tensor]:
        logits = outputs["logits"]
        unlabelled = torch.stack([target["unlabelled"] for target in targets])
        unlabelled = F.pad(unlabelled, (0, logits.shape[2] - unlabelled.shape[1]))  # DETR's "no object"
        ignored = unlabelled[:, None].repeat(1, logits.shape[1], 1)
        for own, (queries, _) in zip(ignored, matches, strict=True):
            own[queries] = False
        masked = {**outputs, "logits": logits.masked_fill(ignored, _NEVER)}
        return class_loss(criterion, masked, targets, matches, box_count)

    return wrapped
