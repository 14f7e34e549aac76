"""From a config to a detector: for the first time, with its downloads, or again from stored weights."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from detfit.config.checking import DATA_PARALLEL_REFUSAL
from detfit.config.schema import (
    Config,
    CustomBackbone,
    CustomModel,
    Freezing,
    RcnnModel,
    SegmenterModel,
    SmpModel,
    TimmBackbone,
    TorchvisionModel,
    TransformersModel,
)
from detfit.config.targets import add_to_import_path, instantiate, parameters
from detfit.datasets.numbering import background_of
from detfit.errors import UserError, first_line
from detfit.messages import listing, logger
from detfit.models.backbones import check_backbone
from detfit.models.detector import Detector
from detfit.models.norms import settle_norms, untrained_batch_norms
from detfit.models.pretrained import (
    load_matching,
    misfit_prefixes,
    named_as_in,
    prefix_of,
    read_tensor_file,
    state_dict_in,
)
from detfit.models.rcnn.coco_weights import COCO_CLASSES, download_coco_weights
from detfit.models.rcnn.model import Rcnn
from detfit.models.segmenter.light import LightSegmenter
from detfit.models.segmenter.model import Segmenter
from detfit.models.segmenter.smp import SmpSegmenter
from detfit.models.timm_backbones import timm_backbone
from detfit.models.torchvision_models import TorchvisionDetector, torchvision_weights
from detfit.structures.geometry import Resize

_QUICK_PROPOSALS = 200


@dataclass(frozen=True)
class ModelSpec:
    """What building a model needs besides the config. Checkpoints store it, so they open without a dataset or a hub."""

    classes: list[str]
    category_ids: list[int | str]
    max_detections: int
    objects_per_image: float = 1.0
    network: dict[str, Any] | None = None  # from `describe_network`
    palette: list[list[int]] | None = None  # RGB by label, if the training masks have one


@dataclass(frozen=True)
class InitialWeights:
    origin: str
    tensors: Mapping[str, Tensor]
    classes: list[str] | None


def describe_network(config: Config) -> dict[str, Any] | None:
    """What a hub model says about itself."""
    return _transformers("loading").describe(config.model) if isinstance(config.model, TransformersModel) else None


def pretrained_classes(config: Config, network: dict[str, Any] | None) -> list[str] | None:
    """The classes that the model detects before any training, or None if it is not a pretrained detector."""
    model = config.model
    if (isinstance(model, RcnnModel) and model.coco) or (isinstance(model, TorchvisionModel) and model.pretrained):
        return COCO_CLASSES
    return network["classes"] if network else None


def pretrained_weights(config: Config, network: dict[str, Any] | None) -> InitialWeights | None:
    """Those of the whole detector that the config names, if it does."""
    model, classes = config.model, pretrained_classes(config, network)
    if isinstance(model, TransformersModel):
        return InitialWeights(model.name, _transformers("loading").pretrained_weights(model, network), classes)
    if isinstance(model, TorchvisionModel) and (model.pretrained or model.weights):
        return InitialWeights(model.weights or "torchvision's COCO weights", torchvision_weights(model), classes)
    if isinstance(model, RcnnModel) and model.weights:
        path = Path(model.weights)
        return InitialWeights(model.weights, state_dict_in(read_tensor_file(path), path), classes)
    if isinstance(model, RcnnModel) and model.coco:
        return InitialWeights("torchvision's COCO weights", download_coco_weights(model.masks), classes)
    return None


def build_detector(config: Config, spec: ModelSpec, initial: InitialWeights | None = None) -> Detector:
    """A model to start a run with: seeded, and filled from `initial` or else with the weights that the config names."""
    given = initial or pretrained_weights(config, spec.network)
    if config.init_classes and not (given and given.classes):
        raise UserError("init_classes is set, but this run starts from no model with named classes. Remove it.")
    has_backbone = given is not None and any("backbone." in name for name in given.tensors)
    model, replaced = _seeded(config, spec, given.tensors if given else {}, pretrained=not has_backbone)
    if given is not None:
        tensors = _fitted(config, spec, model, given)
        filled: tuple[str, ...] = ()
        backbone = prefix_of(model, getattr(model, "backbone", nn.Identity()))
        if has_backbone and backbone in misfit_prefixes(model, tensors):
            logger.info(f"{given.origin} has another backbone, so this one starts from its own weights.")
            by_name = config.model_copy(update={"init_classes": []})
            model, replaced = (build_detector(by_name, spec), []) if initial else _seeded(config, spec, {}, True)
            filled = (backbone,)
        report = load_matching(model, tensors, spec.classes, given.classes, given.origin, filled, config.init_classes)
        logger.info(f"{given.origin}: {report}")
    if replaced:
        logger.warning(f"Untrained BatchNorm depends on the rank count, so GroupNorm replaces {listing(replaced, 3)}.")
    return model


def untouched_detector(config: Config, spec: ModelSpec, given: InitialWeights) -> Detector | None:
    """For a quick look at the boxes that `given` finds. None if they do not fill the model, or have no class rows."""
    if isinstance(config.model, RcnnModel):
        quick = {"masks": False, "test_proposals": min(config.model.test_proposals, _QUICK_PROPOSALS)}
        config = config.model_copy(update={"model": config.model.model_copy(update=quick)})
    model, _ = _seeded(config, spec, given.tensors, pretrained=False)
    tensors, state = _fitted(config, spec, model, given), model.state_dict()
    heads = [name for name in model.class_rows() if name in state]
    if not heads or misfit_prefixes(model, tensors) or any(tensors[name].shape != state[name].shape for name in heads):
        return None
    model.load_state_dict(tensors, strict=False)
    return model.eval()


def _fitted(config: Config, spec: ModelSpec, model: Detector, given: InitialWeights) -> dict[str, Tensor]:
    tensors = named_as_in(model, given.tensors)
    if isinstance(config.model, TransformersModel):
        return _transformers("loading").with_queries(tensors, config.model.queries, spec.network)
    return tensors


def require_ignoring(model: Detector, unlabelled: Mapping[str, Sequence[str]]) -> None:
    """`unlabelled` has, by source, the classes that it does not label."""
    if unlabelled and not model.ignores_unlabelled:
        source, classes = next(iter(unlabelled.items()))
        raise UserError(
            f"{source} does not label {listing(classes)}, and this model would learn them as background on its images. "
            "If they show none, set data.undeclared_classes=background. Otherwise keep the shared classes with "
            "data.classes, or choose one of detfit's R-CNNs or a transformers model."
        )


def rebuild_detector(config: Config, spec: ModelSpec, weights: Mapping[str, Tensor]) -> Detector:
    """The model that `weights` came from. Nothing is downloaded."""
    model = _construct(config, spec, pretrained=False)
    settle_norms(model, weights)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise UserError(
            f"The stored weights do not fit the model: {' '.join(str(error).split())[:400]} Restore the model's code "
            "and settings, or start a new run from these weights with init_from."
        ) from error
    return model


def resize_for(config: Config, spec: ModelSpec, pad_multiple: int = 1) -> Resize:
    """A hub model's own rule and size apply where the config has none."""
    own = spec.network or {}
    size = config.image_size or config.model.default_size or own["size"]
    rule = config.model.resize or own["resize"]
    return Resize(rule, size, pad_multiple, own.get("antialias", True), config.tiles.size)


def takes_backbone(config: Config) -> bool:
    add_to_import_path(config.config_dir)
    if isinstance(config.model, CustomModel):
        return "backbone" in parameters(config.model)
    return not config.model.brings_backbone


def checkpoint_activations(model: Detector) -> None:
    """Trade time for memory, in every part of the model that offers it."""
    timm_parts = [module for module in model.modules() if hasattr(module, "set_grad_checkpointing")]
    hub_parts = [module for module in model.modules() if getattr(module, "supports_gradient_checkpointing", False)]
    if not timm_parts and not hub_parts:
        raise UserError(
            "gradient_checkpointing=true, but no part of this model has a set_grad_checkpointing method. Add one."
        )
    part: Any
    for part in timm_parts[:1]:
        part.set_grad_checkpointing(True)
    for part in hub_parts[:1]:
        part.gradient_checkpointing_enable({"use_reentrant": False})


def _seeded(
    config: Config, spec: ModelSpec, incoming: Mapping[str, Tensor], pretrained: bool
) -> tuple[Detector, list[str]]:
    """A model whose norms suit the `incoming` weights, and the BatchNorm layers that it has had replaced."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        model = _construct(config, spec, pretrained)
        tensors = named_as_in(model, incoming)
        replaced = [] if model.live_batch_norm else untrained_batch_norms(model, tensors)
        settle_norms(model, tensors)
    return model, replaced


def _construct(config: Config, spec: ModelSpec, pretrained: bool) -> Detector:
    model = _network(config, spec, pretrained)
    if isinstance(model, Segmenter):
        model.background = background_of(spec.classes)
    if config.batch_norm == "live":
        if any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
            raise UserError("SyncBatchNorm hangs when ranks make different numbers of passes. Use nn.BatchNorm2d.")
        model.live_batch_norm = True
    return model


def _network(config: Config, spec: ModelSpec, pretrained: bool) -> Detector:
    settings, classes, most = config.model, spec.classes, spec.max_detections
    backbone: Any = _backbone(config.backbone, pretrained) if takes_backbone(config) else None
    if isinstance(settings, RcnnModel):
        backbone = timm_backbone("resnet50", False, None) if backbone is None else backbone
        return Rcnn(backbone, len(classes), most, settings)
    if isinstance(settings, TorchvisionModel):
        return TorchvisionDetector(settings, len(classes), most)
    if isinstance(settings, TransformersModel):
        adapter = _transformers("adapter").TransformersDetector
        return adapter(settings, spec.network, classes, most, spec.objects_per_image)
    most = settings.max_detections or most
    if isinstance(settings, SegmenterModel):
        return LightSegmenter(backbone, len(classes), settings.channels)
    if isinstance(settings, SmpModel):
        return SmpSegmenter(settings, len(classes), pretrained)
    offered = {"classes": classes, "num_classes": len(classes), "max_detections": most, "masks": settings.masks}
    model = instantiate(settings, backbone=backbone, **offered, **({} if pretrained else {"pretrained": False}))
    _refuse_data_parallel(model)
    if not isinstance(model, Detector):
        raise UserError(f"model._target_ gave a {type(model).__name__}. Make it a subclass of detfit.Detector.")
    return model


def _backbone(settings: Freezing, pretrained: bool) -> Any:
    if isinstance(settings, CustomBackbone):
        backbone = instantiate(settings, **({} if pretrained else {"pretrained": False}))
    elif isinstance(settings, TimmBackbone):
        weights = settings.weights if pretrained else None
        backbone = timm_backbone(settings.name, pretrained and settings.pretrained, weights, settings.drop_path)
    else:
        raise UserError("This model has no backbone of its own. Choose one, such as backbone=timm.")
    _refuse_data_parallel(backbone)
    if pretrained:
        check_backbone(backbone)
    return backbone


def _transformers(module: str) -> Any:
    try:
        importlib.import_module("scipy")  # for the matcher
        return importlib.import_module(f"detfit.models.transformers.{module}")
    except ImportError as error:
        raise UserError(
            f'This needs an extra ({first_line(error)}). In its checkout: pip install ".[transformers]"'
        ) from error


def _refuse_data_parallel(model: object) -> None:
    if isinstance(model, nn.Module) and any(isinstance(module, nn.DataParallel) for module in model.modules()):
        raise UserError(DATA_PARALLEL_REFUSAL)
