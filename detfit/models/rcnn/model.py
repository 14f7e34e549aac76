"""The R-CNN detector: backbone, feature pyramid, proposals, heads."""

from dataclasses import replace

import torch
from timm.layers import LayerNorm2d
from torch import Tensor, nn

from detfit.config.schema import RcnnModel
from detfit.models.backbones import Backbone, channels_last, feature_maps
from detfit.models.detector import PROPOSALS_PER_OBJECT, ClassRows, Detector, Limits, PixelNorm
from detfit.models.norms import group_norm
from detfit.models.rcnn import traced
from detfit.models.rcnn.geometry import LossTerm
from detfit.models.rcnn.heads import RegionHeads, assign_regions, moved
from detfit.models.rcnn.pooling import FeatureMaps
from detfit.models.rcnn.proposals import AnchorScores, ProposalNetwork
from detfit.models.rcnn.pyramid import pyramid_for
from detfit.structures.batches import Batch, Instances, on_device


class Rcnn(Detector):
    """Layers run under autocast and their outputs are cast to float32 at once, so all geometry is float32."""

    traceable = True
    ignores_unlabelled = True

    def __init__(self, backbone: Backbone, class_count: int, max_detections: int, config: RcnnModel) -> None:
        super().__init__()
        norm = nn.BatchNorm2d if config.norm == "batch" else group_norm
        # A head sees one region at a time. A pyramid sees windows in training, and whole images afterwards.
        pyramid_norm = LayerNorm2d if config.norm == "layer" else norm
        pyramid = pyramid_for(backbone.channels, backbone.strides, config.fpn_channels, pyramid_norm)
        strides = pyramid.strides
        self.pixel_norm = PixelNorm(backbone.mean, backbone.std)
        self.backbone = backbone
        self.fpn = pyramid
        self.rpn = ProposalNetwork(config, [*strides, 2 * strides[-1]])
        self.roi_heads = RegionHeads(config, class_count, norm)
        for part in (self.fpn, self.rpn, self.roi_heads):
            channels_last(part)
        self.config, self.max_detections, self.score_threshold = config, max_detections, config.score_threshold
        self.class_count = class_count
        self.pad_multiple = max(self.pad_multiple, strides[-1])
        # Crowded images need more proposals than detections.
        self.train_proposals = max(config.proposals, 2 * max_detections)
        self.test_proposals = max(config.test_proposals, 2 * max_detections)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        features, scores = self.features(self.pixel_norm(batch.images, batch.sizes))
        truth, seeds = batch.truth, on_device(batch.seeds, batch.images.device)
        # First what needs no proposals: it is queued while the device runs the backbone, which NMS has to wait for.
        terms = self.rpn.losses(features, scores.anchors, truth.boxes, seeds)
        proposals = self.rpn.propose(scores, self._sizes(batch), self.train_proposals)
        regions = assign_regions(proposals, truth, seeds, self.config.rois_per_image)
        terms |= self.roi_heads.box_losses(features, regions, batch.unlabelled_mask(self.class_count))
        if self.config.masks:
            terms["mask"] = self.roi_heads.mask_loss(features, regions, truth)
        return {name: self.normalise(term) for name, term in terms.items()}

    def normalise(self, term: LossTerm) -> Tensor:
        """By each image's own count. A count over the batch would change with the way a step is shared out."""
        return term.sums / term.counts.clamp(min=1)

    def predict(self, batch: Batch) -> list[Instances]:
        features, found = self._detect(self.pixel_norm(batch.images, batch.sizes), self._sizes(batch))
        if not self.config.masks:
            return found
        boxes = [item.boxes for item in found]
        classes = torch.cat([item.labels for item in found]) + 1
        masks = self.roi_heads.mask_logits(features, *_joined(boxes), classes).sigmoid()
        images = zip(found, _by_image(masks, boxes), strict=True)
        return [replace(item, masks=own, mask_regions=item.boxes) for item, own in images]

    def predict_traced(self, images: Tensor, sizes: Tensor, limits: Limits) -> Instances:
        pixels = self.pixel_norm(images, sizes)
        maps = self.fpn(feature_maps(self.backbone, pixels))
        count = torch.sym_max(self.test_proposals, 2 * limits.most)
        proposals, real = traced.propose(self.rpn(pixels, maps), sizes.float(), count)
        features = traced.StackedMaps(maps, self.fpn.strides)
        return traced.detect(self.roi_heads, features, proposals, real, sizes.float(), limits)

    def capacity(self, max_detections: int) -> int:
        return min(max_detections, max(self.test_proposals, 2 * max_detections) // PROPOSALS_PER_OBJECT)

    def _detect(self, pixels: Tensor, sizes: Tensor) -> tuple[FeatureMaps, list[Instances]]:
        features, scores = self.features(pixels)
        padded = self.rpn.propose(scores, sizes, self.test_proposals)
        proposals = [boxes[real] for boxes, real in zip(padded.boxes, padded.real, strict=True)]
        logits, deltas = self._score(features, proposals)
        if self.config.refine_boxes:
            proposals = [moved(*image) for image in zip(proposals, logits, deltas, sizes, strict=True)]
            later_logits, deltas = self._score(features, proposals)
            logits = [(first + second) / 2 for first, second in zip(logits, later_logits, strict=True)]
        images = zip(proposals, logits, deltas, sizes, strict=True)
        found = [self.roi_heads.detections(*image, self.score_threshold, self.max_detections) for image in images]
        return features, found

    def _score(self, features: FeatureMaps, boxes: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        logits, deltas = self.roi_heads.score_boxes(features, *_joined(boxes))
        return _by_image(logits, boxes), _by_image(deltas, boxes)

    def features(self, pixels: Tensor) -> tuple[FeatureMaps, AnchorScores]:
        maps = self.fpn(feature_maps(self.backbone, pixels))
        return FeatureMaps(maps, self.fpn.strides), self.rpn(pixels, maps)

    def layers_to_compile(self) -> tuple[list[nn.Module], list[nn.Module]]:
        heads = self.roi_heads
        fixed = [self.backbone, self.fpn, self.rpn.head, heads.box_head]
        return fixed, [heads.mask_head] if self.config.masks else []

    def parts(self) -> list[nn.Module]:
        parts = [self.backbone, self.fpn, self.rpn.head.conv, self.roi_heads.box_head]
        return [*parts, self.roi_heads.mask_head] if self.config.masks else parts

    def class_rows(self) -> dict[str, ClassRows]:
        layers = {"box_predictor.cls_score": 1, "box_predictor.bbox_pred": 4, "mask_predictor.mask_fcn_logits": 1}
        return {
            f"roi_heads.{layer}.{tensor}": ClassRows(before=rows, each=rows)
            for layer, rows in layers.items()
            for tensor in ("weight", "bias")
        }

    @staticmethod
    def _sizes(batch: Batch) -> Tensor:
        return on_device(batch.sizes, batch.images.device).float()


def _joined(boxes: list[Tensor]) -> tuple[Tensor, Tensor]:
    """For all images' boxes, the image that each came from, and the boxes."""
    images = [own.new_full(own.shape[:1], number, dtype=torch.long) for number, own in enumerate(boxes)]
    return torch.cat(images), torch.cat(boxes)


def _by_image(values: Tensor, groups: list[Tensor]) -> list[Tensor]:
    return [values] if len(groups) == 1 else list(values.split([len(group) for group in groups]))
