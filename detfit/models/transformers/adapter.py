"""One `Detector` for the whole family."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_convert

from detfit.config.schema import TransformersModel
from detfit.models.detector import ClassRows, Detector, Limits, PixelNorm, as_float32, float32, unpadded
from detfit.models.rcnn.geometry import clip, take
from detfit.models.transformers.loading import new_network
from detfit.models.transformers.loss import local_float32
from detfit.structures.batches import Batch, Instances, on_device

_BOX_LAYERS = re.compile(r"(bbox_predictor|bbox_embed(\.\d+)?|bbox_head|integral)$")
_CLASS_LAYERS = re.compile(r"(class_labels_classifier|class_embed(\.\d+)?|enc_score_head)\.(weight|bias)$")


class TransformersDetector(Detector):
    """DETR is told where the padding is, and its boxes are fractions of the image. The others see the padded canvas."""

    ignores_unlabelled = True

    def __init__(
        self,
        config: TransformersModel,
        description: dict[str, Any],
        classes: Sequence[str],
        max_detections: int,
        objects_per_image: float,
    ) -> None:
        super().__init__()
        self.pixel_norm = PixelNorm(description["mean"], description["std"])
        self.network = new_network(config, description, classes)
        self.network.loss_function = local_float32(self.network.loss_function)
        self.config, self.class_count, self.score_threshold = config, len(classes), config.score_threshold
        self.max_detections, self.objects_per_image = max_detections, objects_per_image
        settings = self.network.config
        self.is_detr = self.traceable = settings.model_type == "detr"
        if self.is_detr:
            self.pad_multiple = 1
        elif settings.model_type == "rf_detr":
            self.pad_multiple = settings.backbone_config.patch_size * settings.backbone_config.num_windows
        for name, module in self.network.named_modules():
            if _BOX_LAYERS.search(name):
                module.forward = partial(_in_float32, module.forward)
        for name, parameter in self.network.named_parameters():
            if name.endswith("mask_token"):  # for masked pre-training only
                parameter.requires_grad_(False)
        self.backbone.stages = _stages(self.backbone)

    @property
    def backbone(self) -> Any:
        return next(module for name, module in self.network.named_modules() if name.endswith("model.backbone"))

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """One value for the whole batch: these losses pool over images, which is what `loss_group_size` is for."""
        labels = []
        for target, frame in zip(batch.targets, self._frames(batch), strict=True):
            label = {"class_labels": target.labels, "boxes": box_convert(target.boxes / frame, "xyxy", "cxcywh")}
            if target.masks is not None:
                below, right = (batch.images.shape[axis] - target.masks.shape[axis] for axis in (-2, -1))
                label["masks"] = F.pad(target.masks, (0, right, 0, below))
            labels.append(label)
        if (unlabelled := batch.unlabelled_mask(self.class_count)) is not None:
            labels = [label | {"unlabelled": own} for label, own in zip(labels, unlabelled, strict=True)]
        loss = self.network(**self._inputs(batch), labels=labels).loss
        if not self.is_detr:
            # A focal loss is divided by the group's own box count, so a group of negatives would outweigh all others.
            # Dividing by the dataset's usual count gives every box and every background the same weight.
            loss = loss * max(1, sum(map(len, batch.targets))) / max(1, self.objects_per_image * len(batch))
        # D-FINE's denoising has nothing to work on without objects.
        idle = [p.sum() for name, p in self.network.named_parameters() if "denoising" in name]
        return {"total": loss + 0 * sum(idle)}

    def predict(self, batch: Batch) -> list[Instances]:
        outputs = self.network(**self._inputs(batch))
        masks = outputs.pred_masks if self.config.masks else [None] * len(batch)
        images = zip(outputs.logits, outputs.pred_boxes, self._frames(batch), masks, strict=True)
        return [self.decode(*image) for image in images]

    def predict_traced(self, images: Tensor, sizes: Tensor, limits: Limits) -> Instances:
        """DETR's."""
        outputs = self.network(pixel_values=self.pixel_norm(images, sizes), pixel_mask=unpadded(images, sizes).long())
        scores, labels = outputs.logits.softmax(dim=2)[:, :, :-1].max(dim=2)
        scores, queries = scores.topk(torch.sym_min(limits.most, scores.shape[1]))
        sides = sizes.float()[:, None]
        corners = box_convert(take(outputs.pred_boxes, queries), "cxcywh", "xyxy") * sides[..., [1, 0, 1, 0]]
        scores = torch.where(scores > limits.least_score, scores, 0)
        return Instances(clip(corners, sides), labels.gather(1, queries), scores=scores)

    def capacity(self, max_detections: int) -> int:
        """Each query has its own places and sizes, so objects are missed well before all queries are in use."""
        return min(max_detections, self.network.config.num_queries // 2)

    def decode(self, logits: Tensor, boxes: Tensor, frame: Tensor, masks: Tensor | None = None) -> Instances:
        """One image's (Q, C) logits and (Q, 4) boxes. `frame` is the width, height, width, height that they span."""
        if self.is_detr:  # its last class is "no object", and a query has one class
            scores, labels = logits.float().softmax(dim=1)[:, :-1].max(dim=1)
            scores, queries = scores.topk(min(self.max_detections, self.network.config.num_queries))
            labels = labels[queries]
        else:
            scores, pairs = logits.float().sigmoid().flatten().topk(min(self.max_detections, logits.numel()))
            queries, labels = pairs // self.class_count, pairs % self.class_count
        sure = scores > self.score_threshold
        scores, labels, queries = scores[sure], labels[sure], queries[sure]
        corners = box_convert(boxes.float()[queries], "cxcywh", "xyxy") * frame
        if masks is None:
            return Instances(corners, labels, scores=scores)
        regions = torch.cat([frame.new_zeros(2), frame[:2]]).expand(len(scores), 4)
        return Instances(corners, labels, masks[queries].float().sigmoid(), scores, regions)

    def parts(self) -> list[nn.Module]:
        ends = ("model.encoder", "model.decoder")
        return [self.backbone, *(module for name, module in self.network.named_modules() if name.endswith(ends))]

    def class_rows(self) -> dict[str, ClassRows]:
        heads = {name: tensor for name, tensor in self.state_dict().items() if _CLASS_LAYERS.search(name)}
        return {name: ClassRows(after=len(tensor) - self.class_count) for name, tensor in heads.items()}

    def _inputs(self, batch: Batch) -> dict[str, Tensor]:
        inputs = {"pixel_values": self.pixel_norm(batch.images, batch.sizes)}
        if self.is_detr:
            inputs["pixel_mask"] = unpadded(batch.images, batch.sizes).long()
        return inputs

    def _frames(self, batch: Batch) -> Tensor:
        sizes = batch.sizes if self.is_detr else [(batch.images.shape[2], batch.images.shape[3])] * len(batch)
        return on_device([size[::-1] * 2 for size in sizes], batch.images.device).float()


def _in_float32(forward: Callable[..., Tensor], *inputs: Any) -> Tensor:
    with float32(inputs[0].device):
        return forward(*as_float32(inputs))


def _stages(backbone: nn.Module) -> list[nn.Module]:
    """By the numbers in the parameters' names: the stem, each stage or block, and whatever follows them."""

    def number(item: tuple[str, nn.Parameter]) -> str | None:
        found = re.search(r"(?:layer|stages)\.?(\d+)", item[0])
        return found[1] if found else None

    return [nn.ParameterList(p for _, p in members) for _, members in groupby(backbone.named_parameters(), number)]
