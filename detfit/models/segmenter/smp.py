"""Any model of segmentation_models_pytorch."""

import importlib
from typing import Any

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from detfit.config.schema import SmpModel
from detfit.errors import UserError, first_line
from detfit.models.detector import ClassRows
from detfit.models.pretrained import downloading, prefix_of
from detfit.models.segmenter.model import Segmenter


class SmpSegmenter(Segmenter):
    def __init__(self, config: SmpModel, class_count: int, pretrained: bool) -> None:
        network = _create(config, class_count, None)
        if pretrained and config.encoder_weights:
            with downloading(config.encoder, "set model.encoder_weights=null"):
                network = _create(config, class_count, config.encoder_weights)
        published = getattr(getattr(network.encoder, "model", None), "pretrained_cfg", {})  # of timm's encoders
        super().__init__(published.get("mean", IMAGENET_DEFAULT_MEAN), published.get("std", IMAGENET_DEFAULT_STD))
        self.network = network

    @property
    def backbone(self) -> nn.Module:
        return self.network.encoder

    def logits(self, pixels: Tensor) -> Tensor:
        return self.network(pixels)

    def class_rows(self) -> dict[str, ClassRows]:
        last = [layer for layer in self.network.segmentation_head.modules() if isinstance(layer, nn.Conv2d)][-1]
        return {prefix_of(self, last) + name: ClassRows() for name, _ in last.named_parameters()}


def _create(config: SmpModel, class_count: int, weights: str | None) -> Any:
    try:
        library = importlib.import_module("segmentation_models_pytorch")
    except ImportError as error:
        raise UserError('model=smp needs an extra. In detfit\'s checkout: pip install ".[smp]"') from error
    if taken := sorted(config.arguments.keys() & {"activation", "aux_params", "classes", "in_channels"}):
        raise UserError(
            f"The model has to map RGB to logits of the dataset's classes. Remove model.arguments.{taken[0]}."
        )
    try:
        return library.create_model(config.name, config.encoder, weights, classes=class_count, **config.arguments)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        if weights:
            raise
        raise UserError(
            f"segmentation_models_pytorch cannot build {config.name} on {config.encoder}: {first_line(error)}\n"
            "Check model.name, model.encoder and model.arguments."
        ) from error
