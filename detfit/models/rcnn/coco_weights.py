"""torchvision's COCO-pretrained Mask R-CNN and Faster R-CNN (v2)."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor
from torchvision.models import WeightsEnum
from torchvision.models.detection import FasterRCNN_ResNet50_FPN_V2_Weights, MaskRCNN_ResNet50_FPN_V2_Weights

from detfit.models.pretrained import downloading

COCO_CLASSES: list[str] = MaskRCNN_ResNet50_FPN_V2_Weights.COCO_V1.meta["categories"][1:]  # less the background


def download_coco_weights(masks: bool) -> Mapping[str, Tensor]:
    return download((MaskRCNN_ResNet50_FPN_V2_Weights if masks else FasterRCNN_ResNet50_FPN_V2_Weights).COCO_V1)


def download(published: WeightsEnum) -> Mapping[str, Tensor]:
    cached = Path(torch.hub.get_dir(), "checkpoints", published.url.rpartition("/")[2])
    with downloading(str(published), f"copy {published.url} to {cached}, or to any place given as model.weights=FILE"):
        return published.get_state_dict(check_hash=True, weights_only=True)
