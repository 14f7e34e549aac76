"""What a user would write instead: torchvision's Mask R-CNN on a ResNet-18 FPN, under Lightning, with torchmetrics."""

import argparse
from pathlib import Path

import timm
import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from torch.utils.data import ConcatDataset, DataLoader
from torchmetrics.detection import MeanAveragePrecision
from torchvision.datasets import CocoDetection, wrap_dataset_for_transforms_v2
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.transforms import v2

from benchmarks.stopwatch import Stopwatch

EPOCHS, IMAGE_SIZE, IMAGES_PER_RANK, LR = 10, 320, 2, 0.005


class Stock(LightningModule):
    def __init__(self, class_count: int, whole_run_steps: int, lr: float) -> None:
        super().__init__()
        self.whole_run_steps, self.lr = whole_run_steps, lr
        body = timm.layers.freeze_batch_norm_2d(timm.create_model("resnet18.a1_in1k", pretrained=True))
        body.conv1.requires_grad_(False)
        body.layer1.requires_grad_(False)
        backbone = BackboneWithFPN(body, {f"layer{n + 1}": str(n) for n in range(4)}, [64, 128, 256, 512], 256)
        self.model = MaskRCNN(backbone, class_count, min_size=IMAGE_SIZE, max_size=IMAGE_SIZE)
        self.metric = MeanAveragePrecision(iou_type=("bbox", "segm"))

    def training_step(self, batch, _):
        return sum(self.model(*batch).values())

    def validation_step(self, batch, _):
        found = [item | {"masks": item["masks"][:, 0] > 0.5} for item in self.model(batch[0])]
        self.metric.update(found, [item | {"masks": item["masks"].bool()} for item in batch[1]])

    def on_validation_epoch_end(self):
        self.log("val/segm_ap", self.metric.compute()["segm_map"])
        self.metric.reset()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([p for p in self.parameters() if p.requires_grad], self.lr, 0.9, weight_decay=5e-4)
        drop = 0.8 * self.whole_run_steps
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda s: min(1, (s + 1) / 30) * 0.1 ** (s >= drop))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def loader(root: Path, split: str, on_gpu: bool, images: int = IMAGES_PER_RANK, repeats: int = 1) -> DataLoader:
    flip = v2.RandomHorizontalFlip(0.5 * (split == "train"))
    steps = v2.Compose([v2.ToImage(), flip, v2.ToDtype(torch.float32, scale=True), v2.ToPureTensor()])
    dataset = CocoDetection(root / split, str(root / f"annotations/instances_{split}.json"), transforms=steps)
    return DataLoader(
        ConcatDataset([wrap_dataset_for_transforms_v2(dataset, ("boxes", "labels", "masks"))] * repeats),
        images,
        shuffle=split == "train",
        collate_fn=lambda samples: [list(column) for column in zip(*samples, strict=True)],
        num_workers=4 * on_gpu,
        pin_memory=on_gpu,
        persistent_workers=on_gpu,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = {"root": Path, "accelerator": str, "devices": int, "steps": int, "lr": float, "timings": str}
    for name, kind in kinds.items():
        parser.add_argument(name, type=kind)
    options = parser.parse_args()
    seed_everything(0)
    train, val = (loader(options.root, split, options.accelerator == "cuda") for split in ("train", "val"))
    Trainer(
        accelerator=options.accelerator,
        devices=options.devices,
        max_epochs=EPOCHS,
        max_steps=options.steps,
        gradient_clip_val=5.0,  # unclipped, it learns to detect nothing
        check_val_every_n_epoch=EPOCHS,
        num_sanity_val_steps=0,
        callbacks=[Stopwatch(options.timings)],
        logger=False,
        enable_checkpointing=False,
    ).fit(
        Stock(max(train.dataset.datasets[0].coco.cats) + 1, EPOCHS * len(train) // options.devices, options.lr),
        train,
        val,
    )


if __name__ == "__main__":
    main()
