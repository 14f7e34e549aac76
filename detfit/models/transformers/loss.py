"""The library's own losses, made local and float32. Every use of its private parts is here, and the contract tests
fail when one of them changes.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers.loss import loss_for_object_detection, loss_lw_detr, loss_rf_detr

from detfit.models.detector import as_float32, float32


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
            patched.enter_context(patch.object(loss_for_object_detection, "is_accelerate_available", bool))
            for module in (loss_lw_detr, loss_rf_detr):
                patched.enter_context(patch.object(module, "_is_torch_distributed_initialized", bool))
            patched.enter_context(patch.object(loss_rf_detr.RfDetrImageLoss, "loss_masks", scalar_mask_losses))
            return loss_function(logits.float(), labels, device, boxes.float(), *as_float32(more), **as_float32(named))

    return wrapped
