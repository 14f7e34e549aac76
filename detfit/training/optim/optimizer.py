"""The optimiser and its parameter groups."""

import inspect
import io
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import timm.optim
import torch
from torch import Tensor, nn

from detfit.config.schema import CustomOptim, Optim
from detfit.config.targets import instantiate, trying
from detfit.errors import UserError
from detfit.messages import listing
from detfit.models.detector import Detector
from detfit.patching import replaced
from detfit.training.optim.freezing import stage_numbers
from detfit.training.optim.muon import Muon

_EMBEDDINGS = ("pos_embed", "position_embeddings", "cls_token", "reg_token", "relative_position_bias")
_LEAST_HIDDEN_WIDTH = 16  # narrower layers put out boxes or scores


def build_optimizer(model: Detector, config: Optim) -> torch.optim.Optimizer:
    scales = _backbone_scales(model, config)
    # Muon helps layers that start from nothing, and its cost grows with the cube of a layer's width.
    for_muon = _hidden_weights(model) - scales.keys() if _name(config) == "muon" else set()
    groups: dict[tuple[float, float, bool], list[nn.Parameter]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            decays = parameter.ndim > 1 and not any(word in name for word in _EMBEDDINGS)  # norms and biases are 1-D
            groups[scales.get(parameter, 1.0), config.weight_decay * decays, parameter in for_muon].append(parameter)
    settings = [
        {"params": members, "lr_scale": scale, "weight_decay": decay, "orthogonal": orthogonal}
        for (scale, decay, orthogonal), members in groups.items()
    ]
    return _construct(config, settings)


def try_optimizer(config: Optim) -> None:
    """Steps on parameters of the shapes that a detector has, and a trip through a checkpoint."""
    expected = "An optimiser has to step without a closure, on dense gradients of any shape. Choose another one."
    with trying(f"The optimiser {_name(config)}", expected), torch.random.fork_rng(devices=[]):
        shapes = [(4, 3, 3, 3), (4, 3), (4,)]
        parameters = [nn.Parameter(torch.ones(shape)) for shape in shapes]
        optimizer = _construct(config, [{"params": [p], "orthogonal": False} for p in parameters])
        for parameter in parameters:
            parameter.grad = torch.ones_like(parameter)
        # torch would ask a GPU whether it is recording a graph, and so start CUDA in the launcher.
        with replaced(torch.cuda, is_available=lambda: False):
            optimizer.step()
        torch.save(optimizer.state_dict(), stored := io.BytesIO())
        optimizer.load_state_dict(torch.load(io.BytesIO(stored.getvalue()), weights_only=True))


def set_lr(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group["lr_scale"]


def _name(config: Optim) -> str:
    return config.target if isinstance(config, CustomOptim) else config.name.lower()


def _construct(config: Optim, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    name = _name(config)
    if name == "sgd":  # fused SGD cannot take in a parameter that is unfrozen later
        return torch.optim.SGD(groups, config.lr, config.momentum)
    if name in ("adamw", "muon"):
        return (Muon if name == "muon" else torch.optim.AdamW)(groups, config.lr, (config.momentum, 0.999), fused=True)
    if isinstance(config, CustomOptim):
        kind = instantiate(config.model_copy(update={"_partial_": True}))
    else:
        kind = _by_name(name)
    if not callable(kind):
        raise UserError("optim is an optimiser that has its parameters already. Give its class, or a partial of it.")
    taken = inspect.signature(kind).parameters
    # The default decay is AdamW's, which would be far too strong as an L2 term.
    offered: dict[str, Any] = {"lr": config.lr, "momentum": config.momentum, "decoupled_weight_decay": True}
    if "betas" in taken and isinstance(betas := taken["betas"].default, tuple) and betas[0] == 0.9:
        offered["betas"] = (config.momentum, *betas[1:])
    own = getattr(kind, "keywords", {})  # of a partial
    return kind(groups, **{key: value for key, value in offered.items() if key in taken and key not in own})


def _by_name(name: str) -> Callable[..., Any]:
    classes = inspect.getmembers(torch.optim, inspect.isclass)
    of_torch = {own.lower(): kind for own, kind in classes if kind is not torch.optim.Optimizer}
    if name not in of_torch and name not in (of_timm := timm.optim.list_optimizers()):
        raise UserError(f"optim.name={name} is unknown. Choose from {listing(sorted({*of_torch, *of_timm}), 200)}.")
    return of_torch.get(name) or timm.optim.get_optimizer_class(name)


def _hidden_weights(model: Detector) -> set[Tensor]:
    """The matrices between two sets of features: no embeddings, and no layers whose rows are classes."""
    by_class = model.class_rows()
    return {
        layer.weight
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d)
        if min(layer.weight.shape[:2]) >= _LEAST_HIDDEN_WIDTH and f"{name}.weight" not in by_class
    }


def _backbone_scales(model: Detector, config: Optim) -> dict[nn.Parameter, float]:
    backbone = getattr(model, "backbone", None)
    if backbone is None:
        return {}
    if config.layer_decay == 1:
        return dict.fromkeys(backbone.parameters(), config.backbone_lr_scale)
    stages = stage_numbers(backbone, "optim.layer_decay")
    last = max(stages.values())
    return {parameter: config.backbone_lr_scale * config.layer_decay ** (last - n) for parameter, n in stages.items()}
