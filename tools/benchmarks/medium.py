"""`size=medium`'s two networks without a download, and the stock stack with the same network, batch and precision."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from PIL import Image
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile
from torchvision.models.detection import MaskRCNN, maskrcnn_resnet50_fpn_v2
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.resnet import Bottleneck

from benchmarks import stock
from detfit.config.compose import as_override
from detfit.models.precision import fastest_precision
from detfit.planning.sizes import preset_for

PRESET = preset_for("medium")
IMAGE_SIZE, OBJECTS_PER_IMAGE = 800, 16  # the shortest side, as the COCO R-CNN has it
NO_LEARNING = 1e-12  # the mask head's work follows the number of good proposals, so neither side may learn
_RECIPE = ("backbone.freeze=2", "optim=adamw", f"optim.lr={NO_LEARNING}", "augment=flip", "tiles.size=null")
CONVNEXT_SETTINGS = (
    "model=mask_rcnn",
    *(f"{key}={value}" for key, value in PRESET.network.items()),
    f"model.rois_per_image={PRESET.regions}",
    f"model.mask_rois_per_image={PRESET.regions // 8}",
    "backbone.pretrained=false",
    *_RECIPE,
)
_PROFILED_STEPS, _KERNELS = 2, 10


def settings(scratch: Path) -> tuple[str, ...]:
    """For the R-CNN that `medium` starts from, with random weights in place of COCO's."""
    if not (weights := scratch / "random_weights.pth").exists():
        torch.save(stock_model(class_count=91).state_dict(), weights)
    return (f"model={PRESET.detectors[0]['model']}", *as_override("model.weights", weights), *_RECIPE)


def stock_model(image_size: int = IMAGE_SIZE, class_count: int = 2) -> MaskRCNN:
    model = maskrcnn_resnet50_fpn_v2(num_classes=class_count, min_size=image_size)
    body = model.backbone.body
    for frozen in (body.conv1, body.bn1, body.layer1):
        frozen.requires_grad_(False)
    for block in (module for module in body.modules() if isinstance(module, Bottleneck)):
        torch.nn.init.constant_(block.bn3.weight, 0.1)  # or each block would double the variance under frozen BatchNorm
    return model


def stock_convnext() -> MaskRCNN:
    body = timm.create_model(PRESET.network["backbone.name"], features_only=True)
    for frozen in (body.stem_0, body.stem_1, body.stages_0):
        frozen.requires_grad_(False)
    levels = {f"stages_{level}": str(level) for level in range(4)}
    backbone = BackboneWithFPN(body, levels, body.feature_info.channels(), 256)
    return MaskRCNN(backbone, num_classes=2, min_size=PRESET.windows[0], max_size=PRESET.windows[0])


def write_dataset(root: Path, train_images: int) -> None:
    """JPEGs of smooth noise, each with diamonds of one class as polygons."""
    random = np.random.default_rng(0)
    (root / "annotations").mkdir(parents=True)
    for split, count in (("train", train_images), ("val", 1)):
        (root / split).mkdir()
        images, annotations = [], []
        for number in range(1, count + 1):
            noise = Image.fromarray(random.integers(0, 255, (120, 160, 3), dtype=np.uint8))
            noise.resize((640, 480)).save(root / split / f"{number}.jpg")
            images.append({"id": number, "file_name": f"{number}.jpg", "width": 640, "height": 480})
            for x, y, r in random.integers((100, 100, 10), (540, 380, 100), (OBJECTS_PER_IMAGE, 3)).tolist():
                shape = {
                    "bbox": [x - r, y - r, 2 * r, 2 * r],
                    "segmentation": [[x - r, y, x, y - r, x + r, y, x, y + r]],
                }
                annotations.append(shape | {"id": len(annotations) + 1, "image_id": number, "category_id": 1})
        content = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "diamond"}]}
        (root / f"annotations/instances_{split}.json").write_text(json.dumps(content))


class Measurement(Callback):
    """Times `timed` steps after `warm_up`, profiles a few more, writes rank 0's figures to `path`, and stops."""

    def __init__(self, path: str, warm_up: int, timed: int) -> None:
        self._path, self._warm_up, self._timed = Path(path), warm_up, timed
        self._steps, self._waiting, self._ended = 0, 0.0, 0.0

    def on_train_batch_start(self, *_: Any) -> None:
        if self._warm_up <= self._steps < self._warm_up + self._timed:
            self._waiting += time.perf_counter() - self._ended

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._steps += 1
        on_gpu, timed = pl_module.device.type == "cuda", self._steps - self._warm_up
        if on_gpu and timed in (0, self._timed, self._timed + _PROFILED_STEPS):
            torch.cuda.synchronize()
        self._ended = time.perf_counter()
        if timed == 0:
            self._started = self._ended
        elif timed == self._timed:
            self._seconds = self._ended - self._started
            self._profile = profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU])
            self._profile.start()
        elif timed == self._timed + _PROFILED_STEPS:
            self._profile.stop()
            trainer.should_stop = True
            if trainer.is_global_zero:
                self._path.write_text(json.dumps(self._figures(on_gpu)))

    def _figures(self, on_gpu: bool) -> dict[str, Any]:
        events = self._profile.key_averages()
        if on_gpu:
            times = {own.key: own.self_device_time_total for own in events if own.device_type == DeviceType.CUDA}
        else:
            times = {own.key: own.self_cpu_time_total for own in events}
        dearest = sorted(times, key=times.get, reverse=True)[:_KERNELS]
        return {
            "step_seconds": self._seconds / self._timed,
            "waiting": self._waiting / self._seconds,
            "peak_bytes": torch.cuda.max_memory_allocated() if on_gpu else None,
            "kernels": {name: times[name] / sum(times.values()) for name in dearest},
        }


class Stock(LightningModule):
    def __init__(self, image_size: int) -> None:
        super().__init__()
        self.model = stock_model(image_size)

    def training_step(self, batch, _):
        return sum(self.model(*batch).values())

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], NO_LEARNING)


def main() -> None:
    """Trains the stock side."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("path")
    parser.add_argument("accelerator")
    for name in ("devices", "images_per_rank", "image_size", "warm_up", "timed"):
        parser.add_argument(name, type=int)
    options = parser.parse_args()
    on_gpu = options.accelerator == "cuda"
    Trainer(
        accelerator=options.accelerator,
        devices=options.devices,
        precision=fastest_precision(on_gpu),
        max_epochs=1,
        callbacks=[Measurement(options.path, options.warm_up, options.timed)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(Stock(options.image_size), stock.loader(options.root, "train", on_gpu, options.images_per_rank, repeats=100))


if __name__ == "__main__":
    main()
