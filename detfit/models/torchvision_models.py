"""torchvision's detection models by name. Their own resizing is taken out, because the loader has done that."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.detection.image_list import ImageList

from detfit.config.schema import TorchvisionModel
from detfit.config.targets import trying
from detfit.errors import UserError
from detfit.messages import listing
from detfit.models.detector import PROPOSALS_PER_OBJECT, ClassRows, Detector, PixelNorm, as_float32, float32
from detfit.models.pretrained import read_tensor_file, state_dict_in
from detfit.models.rcnn.coco_weights import download
from detfit.structures.batches import Batch, Instances

_LAYERS = ("backbone", "head", "rpn.head", "roi_heads.box_head", "roi_heads.mask_head")  # these run under autocast
_DENSE_CLASS_LAYER = "head.classification_head.cls_logits"
_CANDIDATE_CAPS = {"rpn_pre_nms_top_n_test", "rpn_post_nms_top_n_test", "topk_candidates"}
_USUAL_DETECTIONS = 100
_CLASS_ROWS = {
    "roi_heads.box_predictor.cls_score": ClassRows(before=1),
    "roi_heads.box_predictor.bbox_pred": ClassRows(before=4, each=4),
    "roi_heads.mask_predictor.mask_fcn_logits": ClassRows(before=1),
}


class TorchvisionDetector(Detector):
    def __init__(self, config: TorchvisionModel, class_count: int, max_detections: int) -> None:
        super().__init__()
        self.model = _build(config, num_classes=class_count + 1)  # torchvision's class 0 is the background
        own = self.model.transform
        self.pixel_norm, self._least_size = PixelNorm(own.image_mean, own.image_std), own.fixed_size or (0, 0)
        self.model.transform = _PassThrough()
        heads = getattr(self.model, "roi_heads", self.model)
        heads.score_thresh, heads.detections_per_img = config.score_threshold, max_detections
        self._has_own_caps = not _CANDIDATE_CAPS.isdisjoint(config.arguments)
        if heads is self.model:
            heads.topk_candidates = self._candidates(heads.topk_candidates, max_detections)
        else:
            for caps in (self.model.rpn._pre_nms_top_n, self.model.rpn._post_nms_top_n):  # they have no public name
                caps["testing"] = self._candidates(caps["testing"], max_detections)
        if config.masks and getattr(heads, "mask_head", None) is None:
            raise UserError(f"{config.name} predicts no masks. Set model.masks=false, or choose a maskrcnn.")
        if not config.masks and heads is not self.model:
            heads.mask_roi_pool = heads.mask_head = heads.mask_predictor = None
        self._autocast = float32(torch.device("cpu"))
        for name, layer in self.model.named_modules():
            if name in _LAYERS:
                layer.forward = partial(self._under_autocast, layer.forward)
        self.backbone.stages = [stage for name, stage in self.backbone.named_children() if name.startswith("layer")]

    @property
    def backbone(self) -> Any:
        """Without the feature pyramid, which is no part of a classifier."""
        return getattr(self.model.backbone, "body", self.model.backbone)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Each is one value for the whole batch, which is what `loss_group_size` is for."""
        targets = [{"boxes": own.boxes, "labels": own.labels + 1, "masks": own.masks} for own in batch.targets]
        return self._forward(batch, targets)

    def predict(self, batch: Batch) -> list[Instances]:
        results = []
        for found in self._forward(batch):
            masks, regions = (found["masks"][:, 0], found["boxes"]) if "masks" in found else (None, None)
            objects = Instances(found["boxes"], found["labels"] - 1, masks, found["scores"], regions)
            results.append(objects[objects.labels >= 0])
        return results

    def capacity(self, max_detections: int) -> int:
        rpn = getattr(self.model, "rpn", None)
        usual = self.model.topk_candidates if rpn is None else rpn._post_nms_top_n["testing"]
        return min(max_detections, self._candidates(usual, max_detections) // PROPOSALS_PER_OBJECT)

    def parts(self) -> list[nn.Module]:
        ends = ("backbone.fpn", "head.conv", "roi_heads.box_head", "roi_heads.mask_head")
        return [self.backbone, *(module for name, module in self.model.named_modules() if name.endswith(ends))]

    def class_rows(self) -> dict[str, ClassRows]:
        dense = getattr(getattr(self.model, "head", None), "classification_head", None)  # RetinaNet's and FCOS's
        layers = _CLASS_ROWS | {_DENSE_CLASS_LAYER: ClassRows(before=1, anchors=getattr(dense, "num_anchors", 1))}
        return {f"model.{name}.{part}": rows for name, rows in layers.items() for part in ("weight", "bias")}

    def _candidates(self, usual: int, max_detections: int) -> int:
        """Crowded images need more proposals than detections. A cap in `model.arguments` stays."""
        is_raised = max_detections > _USUAL_DETECTIONS and not self._has_own_caps
        return max(usual, 2 * max_detections) if is_raised else usual

    def _forward(self, batch: Batch, targets: list[dict[str, Any]] | None = None) -> Any:
        pixels, device = self.pixel_norm(batch.images, batch.sizes), batch.images.device
        right, below = (max(0, least - side) for least, side in zip(self._least_size, pixels.shape[:1:-1], strict=True))
        pixels = F.pad(pixels, (0, right, 0, below))  # SSD's last layers need that much
        self._autocast = torch.autocast(
            device.type, torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        )
        with float32(device):
            return self.model(_Images(pixels, batch.sizes), targets)

    def _under_autocast(self, forward: Callable[..., Any], *inputs: Any) -> Any:
        with self._autocast:
            return as_float32(forward(*inputs))


def torchvision_weights(config: TorchvisionModel) -> Mapping[str, Tensor]:
    """Under the names that the model's layers have today."""
    if config.weights:
        weights: Mapping[str, Tensor] = state_dict_in(read_tensor_file(Path(config.weights)), Path(config.weights))
    else:
        weights = download(torchvision.models.get_model_weights(_known(config.name)).DEFAULT)
    if "layer1.0.conv1.weight" in weights:
        return {f"backbone.body.{name}": tensor for name, tensor in weights.items()}
    with suppress(RuntimeError):  # for other classes than COCO's. torchvision renames an old file's layers as it loads
        (model := _build(config)).load_state_dict(weights)
        return model.state_dict()
    return weights


def _known(name: str) -> str:
    names = torchvision.models.list_models(torchvision.models.detection, exclude="keypoint*")
    if name.lower() not in names:
        raise UserError(f"model.name={name} is no detection model of torchvision. Choose from {listing(names, 30)}.")
    return name.lower()


def _build(config: TorchvisionModel, **arguments: Any) -> Any:
    with trying(config.name, "Check model.arguments."):
        arguments |= config.arguments | {"weights": None, "weights_backbone": None}
        return torchvision.models.get_model(_known(config.name), **arguments)


class _Images(list[Tensor]):
    """torchvision takes a list of images. This one also holds them as the padded batch that they are."""

    def __init__(self, pixels: Tensor, sizes: list[tuple[int, int]]) -> None:
        super().__init__(pixels)
        self.batch = ImageList(pixels, sizes)


class _PassThrough(nn.Module):
    def forward(self, images: _Images, targets: Any) -> tuple[ImageList, Any]:
        return images.batch, targets

    def postprocess(self, detections: Any, *_: Any) -> Any:
        return detections
