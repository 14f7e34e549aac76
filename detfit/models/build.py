"""From a config to a detector: for the first time, with its downloads, or again from stored weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from detfit.config.checking import DATA_PARALLEL_REFUSAL
from detfit.config.schema import Config, CustomBackbone, RcnnModel
from detfit.config.targets import accepts, add_to_import_path, instantiate
from detfit.errors import UserError, first_line
from detfit.messages import logger
from detfit.models.backbones import check_backbone, timm_backbone
from detfit.models.detector import Detector
from detfit.models.norms import settle_norms
from detfit.models.pretrained import load_matching, named_as_in
from detfit.models.rcnn.model import Rcnn
from detfit.structures import Resize


@dataclass(frozen=True)
class Blueprint:
    """What building a model needs besides the config. Checkpoints store it, so they open without a dataset."""

    classes: list[str]
    category_ids: list[int | str]
    max_detections: int


@dataclass(frozen=True)
class InitialWeights:
    origin: str
    tensors: Mapping[str, Tensor]
    classes: list[str] | None


def build_detector(config: Config, blueprint: Blueprint, initial: InitialWeights | None = None) -> Detector:
    """A model to start a run with: seeded, pretrained as the config says, and then overlaid with `initial`."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        model = _construct(config, blueprint, pretrained=initial is None or not _covers_backbone(initial))
        tensors = named_as_in(model, initial.tensors) if initial else {}
        settle_norms(model, tensors)
    if initial is not None:
        report = load_matching(model, tensors, blueprint.classes, initial.classes, initial.origin)
        logger.info(f"{initial.origin}: {report}")
    return model


def rebuild_detector(config: Config, blueprint: Blueprint, weights: Mapping[str, Tensor]) -> Detector:
    """The model that `weights` came from. Nothing is downloaded."""
    model = _construct(config, blueprint, pretrained=False)
    settle_norms(model, weights)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise UserError(
            f"The stored weights do not fit the model: {first_line(ValueError(' '.join(str(error).split())))}. Restore "
            "the model's code and settings, or start a new run from these weights with init_from."
        ) from error
    return model


def resize_for(config: Config, model: Detector) -> Resize:
    return Resize(config.model.resize, config.image_size or config.model.default_size, model.pad_multiple)


def takes_backbone(config: Config) -> bool:
    add_to_import_path(config.config_dir)
    return isinstance(config.model, RcnnModel) or accepts(config.model, "backbone")


def _covers_backbone(initial: InitialWeights) -> bool:
    return any("backbone." in name for name in initial.tensors)


def _construct(config: Config, blueprint: Blueprint, pretrained: bool) -> Detector:
    offered: dict[str, Any] = {} if pretrained else {"pretrained": False}
    if takes_backbone(config):
        offered["backbone"] = _backbone(config, pretrained)
    class_count = len(blueprint.classes)
    if isinstance(config.model, RcnnModel):
        model = Rcnn(offered["backbone"], class_count, blueprint.max_detections, config.model)
    else:
        offered |= {
            "classes": blueprint.classes,
            "num_classes": class_count,
            "max_detections": blueprint.max_detections,
        }
        model = instantiate(config.model, masks=config.model.masks, **offered)
    _refuse_data_parallel(model)
    if not isinstance(model, Detector):
        raise UserError(f"model._target_ gave a {type(model).__name__}. Make it a subclass of detfit.Detector.")
    return model


def _backbone(config: Config, pretrained: bool) -> Any:
    settings = config.backbone
    if isinstance(settings, CustomBackbone):
        backbone = instantiate(settings, **({} if pretrained else {"pretrained": False}))
    else:
        backbone = timm_backbone(
            settings.name, pretrained and settings.pretrained, settings.weights if pretrained else None
        )
    _refuse_data_parallel(backbone)
    if pretrained:
        check_backbone(backbone)
    return backbone


def _refuse_data_parallel(model: object) -> None:
    if isinstance(model, nn.Module) and any(isinstance(module, nn.DataParallel) for module in model.modules()):
        raise UserError(DATA_PARALLEL_REFUSAL)
