"""Freezing. DDP reduces exactly the parameters that required a gradient when it wrapped the model.

So what stays frozen is frozen before the wrap. What is unfrozen later is wrapped as trainable, and only hidden from
autograd until then. Made trainable after the wrap, it would get each rank's own gradient, and the ranks would drift.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase

from torch import nn

from detfit.config.schema import Freezing
from detfit.errors import UserError
from detfit.messages import listing
from detfit.models.detector import Detector

_NAME_PREFIXES = ("", "backbone.", "backbone.body.")


def freeze(model: Detector, config: Freezing) -> list[nn.Parameter]:
    """Call before the DDP wrap. Returns the parameters that are frozen only until `backbone.unfreeze_at`."""
    frozen = frozen_parameters(model, config)
    if config.unfreeze_at is not None:
        return frozen
    for parameter in frozen:
        parameter.requires_grad_(False)
    return []


@contextmanager
def hidden_from_autograd(parameters: Sequence[nn.Parameter]) -> Iterator[None]:
    """A forward pass in here records no graph for `parameters`, so the backward pass does not pay for them."""
    for parameter in parameters:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(True)


def frozen_parameters(model: Detector, config: Freezing) -> list[nn.Parameter]:
    """The otherwise trainable parameters that `backbone.freeze` selects."""
    chosen = {parameter for choice in config.freeze for parameter in _select(model, choice)}
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if chosen.issuperset(trainable):
        raise UserError(f"backbone.freeze={config.freeze} leaves nothing to train. Freeze less.")
    return [parameter for parameter in trainable if parameter in chosen]


def stage_numbers(backbone: nn.Module, setting: str) -> dict[nn.Parameter, int]:
    """Each parameter's stage. One that is in none, such as a class token, belongs to the stem."""
    stages = getattr(backbone, "stages", None)
    if not stages:
        raise UserError(
            f"{setting} needs stages, and {type(backbone).__name__} declares none. Give it a `stages` list."
        )
    numbers = {parameter: number for number, stage in enumerate(stages) for parameter in stage.parameters()}
    return {parameter: numbers.get(parameter, 0) for parameter in backbone.parameters()}


def _select(model: Detector, choice: int | str) -> list[nn.Parameter]:
    backbone = getattr(model, "backbone", None)
    if isinstance(choice, int):
        if not choice or backbone is None:
            return []
        numbers = stage_numbers(backbone, f"backbone.freeze={choice}")
        if abs(choice) > len(backbone.stages):
            raise UserError(
                f"backbone.freeze={choice}, but the backbone has {len(backbone.stages)} stages. Use fewer, or all."
            )
        chosen = range(len(backbone.stages))[slice(choice) if choice > 0 else slice(choice, None)]
        return [parameter for parameter, number in numbers.items() if number in chosen]
    if choice == "all" and backbone is not None:
        return list(backbone.parameters())
    patterns = [prefix + choice + suffix for prefix in _NAME_PREFIXES for suffix in ("", ".*")]
    matched = [parameter for name, parameter in model.named_parameters() if any(fnmatchcase(name, p) for p in patterns)]
    if not matched:
        names = dict.fromkeys(".".join(name.split(".")[:3]) for name, _ in model.named_parameters())
        raise UserError(
            f"backbone.freeze: {choice!r} matches no parameter. Their names begin with {listing(names, 12)}."
        )
    return matched
