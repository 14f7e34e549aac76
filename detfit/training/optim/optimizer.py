"""Parameter groups, and the learning rate as a function of the step. There is no scheduler state to restore."""

import math
from collections import defaultdict

import torch
from torch import Tensor, nn

from detfit.config.schema import Optim
from detfit.models.detector import Detector
from detfit.training.optim.freezing import stage_numbers
from detfit.training.optim.muon import Muon

_EMBEDDINGS = ("pos_embed", "position_embeddings", "cls_token", "reg_token", "relative_position_bias")
_LEAST_HIDDEN_WIDTH = 16  # narrower layers put out boxes or scores


def build_optimizer(model: Detector, config: Optim) -> torch.optim.Optimizer:
    scales = _backbone_scales(model, config)
    # Muon helps layers that start from nothing, and its cost grows with the cube of a layer's width.
    for_muon = _hidden_weights(model) - scales.keys() if config.name == "muon" else set()
    groups: dict[tuple[float, float, bool], list[nn.Parameter]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            decays = parameter.ndim > 1 and not any(word in name for word in _EMBEDDINGS)  # norms and biases are 1-D
            groups[scales.get(parameter, 1.0), config.weight_decay * decays, parameter in for_muon].append(parameter)
    settings = [
        {"params": members, "lr_scale": scale, "weight_decay": decay, "orthogonal": orthogonal}
        for (scale, decay, orthogonal), members in groups.items()
    ]
    if config.name == "sgd":  # fused SGD cannot take in a parameter that is unfrozen later
        return torch.optim.SGD(settings, config.lr, config.momentum)
    kind = Muon if config.name == "muon" else torch.optim.AdamW
    return kind(settings, config.lr, (config.momentum, 0.999), fused=True)


def lr_factor(config: Optim, step: int, total_steps: int) -> float:
    """Linear warm-up, then a cosine down to `final_lr_scale`."""
    warmup = min(config.warmup_steps, total_steps // 10)
    if step < warmup:
        return (step + 1) / (warmup + 1)
    cosine = (1 + math.cos(math.pi * (step - warmup) / max(1, total_steps - warmup))) / 2
    return config.final_lr_scale + (1 - config.final_lr_scale) * cosine


def set_lr(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group["lr_scale"]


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
