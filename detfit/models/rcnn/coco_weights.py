"""torchvision's COCO-pretrained Mask R-CNN and Faster R-CNN (v2)."""

from collections.abc import Mapping

from torch import Tensor
from torchvision.models.detection import FasterRCNN_ResNet50_FPN_V2_Weights, MaskRCNN_ResNet50_FPN_V2_Weights

from detfit.models.pretrained import downloading

COCO_CLASSES: list[str] = MaskRCNN_ResNet50_FPN_V2_Weights.COCO_V1.meta["categories"][1:]  # less the background


def download_coco_weights(masks: bool) -> Mapping[str, Tensor]:
    published = (MaskRCNN_ResNet50_FPN_V2_Weights if masks else FasterRCNN_ResNet50_FPN_V2_Weights).COCO_V1
    with downloading(str(published), f"model.weights=FILE with a copy of {published.url}"):
        return published.get_state_dict(check_hash=True, weights_only=True)
