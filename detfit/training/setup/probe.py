"""One trial step on a made-up image, to find before training what would otherwise show late or never."""

import shlex

import torch

from detfit.config.schema import Config
from detfit.errors import UserError, first_line
from detfit.messages import listing, logger
from detfit.models.contract import check_loss_form
from detfit.models.detector import Detector
from detfit.models.precision import autocast
from detfit.models.synthetic import synthetic_batch
from detfit.structures.geometry import Resize
from detfit.training.optim.freezing import frozen_parameters


def probe(model: Detector, config: Config, resize: Resize, precision: str, device: torch.device) -> None:
    """Leaves the weights and buffers as they were."""
    batch = synthetic_batch([2], resize, class_count=1, masks=config.model.masks).to(device)
    buffers = [buffer.clone() for buffer in model.buffers()]
    randomness = _generator_state(device)
    try:
        with autocast(precision, device):
            terms = model.train().losses(batch)
        check_loss_form(terms, batch)
        torch.stack([term.float().sum() for term in terms.values()]).sum().backward()
    except RuntimeError as error:
        if config.exact and "deterministic" in str(error):
            raise UserError(
                f"exact=true needs deterministic kernels, and this model has none on {device.type}: "
                f"{first_line(error).partition(', but')[0]}. Set exact=false, or choose another model."
            ) from error
        raise
    if not torch.equal(randomness, _generator_state(device)) and not (config.loss_group_size or config.exact):
        logger.warning(
            "The model draws random numbers of its own (dropout, stochastic depth), so its result depends on which "
            "images share a pass. Set loss_group_size to make it independent of the rank count."
        )
    _warn_of_unused(model, config)
    model.zero_grad()
    for buffer, before in zip(model.buffers(), buffers, strict=True):
        buffer.copy_(before)


def _warn_of_unused(model: Detector, config: Config) -> None:
    frozen = set(frozen_parameters(model, config.backbone))
    unused = [name for name, p in model.named_parameters() if p.requires_grad and p.grad is None and p not in frozen]
    if unused:
        setting = f"backbone.freeze=[{','.join(map(str, [*config.backbone.freeze, *unused]))}]"
        logger.warning(
            f"These parameters got no gradient from a trial image: {listing(unused)}. That is fine if only some "
            f"batches use them. If none does, freeze them with {shlex.quote(setting)}."
        )


def _generator_state(device: torch.device) -> torch.Tensor:
    states = [torch.get_rng_state()] + ([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])
    return torch.cat(states)
