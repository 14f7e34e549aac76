"""The checks that every detector has to pass, callable on a user's own."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from detfit.errors import UserError
from detfit.messages import listing, logger
from detfit.models.detector import BATCH_NORMS, Detector
from detfit.models.norms import untrained_batch_norms
from detfit.models.synthetic import synthetic_batch
from detfit.patching import replaced
from detfit.structures.batches import Batch, Instances
from detfit.structures.geometry import Resize

_COLLECTIVES = (
    "all_reduce", "all_gather", "all_gather_object", "all_gather_into_tensor", "broadcast", "reduce", "barrier",
)  # fmt: skip
_BATCHES = {"objects": [2, 1], "no objects": [0, 0], "an empty and a full image": [0, 3]}


def check_detector(model: Detector, num_classes: int, masks: bool = False, image_size: int = 128) -> None:
    """Try `model` on made-up batches, and raise `UserError` at the first breach of the `Detector` contract.

    Full, empty and mixed batches must give finite losses, the same keys, and a gradient for each trainable parameter.
    Predictions must have the documented form. No collective may run.
    """
    if not isinstance(model, Detector):
        raise UserError(f"{type(model).__name__} is not a subclass of detfit.Detector.")
    device, was_training = next(model.parameters()).device, model.training
    resize = Resize("longest", image_size, model.pad_multiple)
    batches = {name: synthetic_batch(n, resize, num_classes, masks).to(device) for name, n in _BATCHES.items()}
    try:
        with _collectives_forbidden():
            _check_norms(model.train())
            keys = {name: _check_losses(model, batch, name) for name, batch in batches.items()}
            if len(set(map(frozenset, keys.values()))) > 1:
                raise UserError(f"losses() must return the same keys for every batch, but returned {keys}.")
            for batch in batches.values():
                with torch.no_grad():
                    found = model.eval().predict(batch)
                if len(found) != len(batch):
                    raise UserError(f"predict() gave {len(found)} results for {len(batch)} images. Give one for each.")
                for instances in found:
                    _check_prediction(instances, num_classes, masks, device)
    finally:
        model.train(was_training).zero_grad()


def _check_norms(model: Detector) -> None:
    norms = {name: module for name, module in model.named_modules() if isinstance(module, BATCH_NORMS)}
    live = [name for name, norm in norms.items() if norm.training or any(p.requires_grad for p in norm.parameters())]
    untrained = untrained_batch_norms(model, {})
    if refused := [name for name in live if name in untrained or norms[name].training]:
        raise UserError(
            f"The model trains the BatchNorm layers {listing(refused)}, which would tie an image's loss to its rank. "
            "Use GroupNorm, which is what training puts in the place of an untrained one."
        )
    if live:
        logger.warning(f"Training will freeze the pretrained BatchNorm layers {listing(live)}.")


def check_loss_form(terms: object, batch: Batch) -> None:
    shapes = [getattr(term, "shape", None) for term in terms.values()] if isinstance(terms, dict) else []
    if not shapes or any(shape not in ((), (len(batch),)) for shape in shapes):
        raise UserError("losses() must return a dict of tensors, each a scalar or one value for each image.")


def _check_losses(model: Detector, batch: Batch, description: str) -> list[str]:
    model.zero_grad()
    terms = model.losses(batch)
    check_loss_form(terms, batch)
    if bad := [name for name, term in terms.items() if not term.isfinite().all()]:
        raise UserError(f"On a batch with {description}, the loss {listing(bad)} is not finite. Guard its divisions.")
    total = torch.stack([term.mean() for term in terms.values()]).sum()
    if total.requires_grad:
        total.backward()
    trainable = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    if bad := [name for name, p in trainable if p.grad is None or not p.grad.isfinite().all()]:
        raise UserError(f"On a batch with {description}, {listing(bad)} got no finite gradient. Use or freeze them.")
    return list(terms)


def _check_prediction(found: Instances, num_classes: int, masks: bool, device: torch.device) -> None:
    count = len(found)
    dtypes = {"boxes": torch.float32, "labels": torch.int64, "scores": torch.float32}
    for name, dtype in dtypes.items():
        tensor, wanted = getattr(found, name), ((count, 4) if name == "boxes" else (count,), dtype, device)
        given = None if tensor is None else (tuple(tensor.shape), tensor.dtype, tensor.device)
        if given != wanted:
            raise UserError(f"predict() must give {name} as {wanted}, also when there are none, but gave {given}.")
    if ((found.labels < 0) | (found.labels >= num_classes)).any():
        raise UserError(f"predict() must give labels from 0 to {num_classes - 1}. Remove any background offset.")
    if masks and (found.masks is None or found.masks.ndim != 3 or len(found.masks) != count):
        raise UserError("predict() must give masks as (N, h, w), also when there are none.")


@contextmanager
def _collectives_forbidden() -> Iterator[None]:
    """Pretends to be one of two ranks, because libraries communicate only then."""

    def refuse(*_: object, **__: object) -> None:
        raise UserError(
            "The model calls a collective, which hangs when ranks make different numbers of passes. Remove it."
        )

    with (
        replaced(dist, is_initialized=lambda: True, get_world_size=lambda *_: 2, get_rank=lambda *_: 0),
        replaced(dist, **dict.fromkeys(_COLLECTIVES, refuse)),
    ):
        yield
