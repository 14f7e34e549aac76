"""torchvision's COCO-pretrained Mask R-CNN and Faster R-CNN (v2), under this model's names."""

from pathlib import Path

from torch import Tensor
from torchvision.models.detection import FasterRCNN_ResNet50_FPN_V2_Weights, MaskRCNN_ResNet50_FPN_V2_Weights

from detfit.config.schema import RcnnModel
from detfit.models.pretrained import downloading, read_tensor_file, state_dict_in

COCO_CLASSES: list[str] = MaskRCNN_ResNet50_FPN_V2_Weights.COCO_V1.meta["categories"][1:]  # less the background


def coco_weights(config: RcnnModel) -> dict[str, Tensor]:
    if config.weights is not None:
        state = state_dict_in(read_tensor_file(Path(config.weights)), Path(config.weights))
    else:
        published = (MaskRCNN_ResNet50_FPN_V2_Weights if config.masks else FasterRCNN_ResNet50_FPN_V2_Weights).COCO_V1
        with downloading(str(published), f"model.weights=FILE with a copy of {published.url}"):
            state = published.get_state_dict(check_hash=True, weights_only=True)
    return {name.replace("backbone.fpn.", "fpn."): tensor for name, tensor in state.items()}
