"""segmentation_models_pytorch's U-Net with Lightning and torchmetrics, as its examples train it, on CamVid's layout."""

import sys
from pathlib import Path
from typing import Any

import lightning
import segmentation_models_pytorch as smp
import torch
import torchmetrics
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import tv_tensors
from torchvision.transforms import v2

from benchmarks.training_clock import TrainingClock

ENCODER = "tu-resnet18.a1_in1k"
EPOCHS, BATCH_SIZE, CROP, LR = 6, 8, 256, 1e-3


class Masks(Dataset):
    def __init__(self, root: Path, split: str, void: int) -> None:
        self._images, self._masks = sorted((root / split).iterdir()), root / f"{split}annot"
        augment = [v2.RandomCrop(CROP), v2.RandomHorizontalFlip(), v2.ColorJitter(0.2, 0.2, 0.2)]
        pad = v2.Pad([0, 0, 0, 24], fill={tv_tensors.Mask: void, "others": 0})  # to a multiple of 32
        normalise = [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
        self._transform = v2.Compose([v2.ToImage(), *(augment if split == "train" else [pad]), *normalise])

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, number: int) -> tuple[Tensor, Tensor]:
        file = self._images[number]
        image, mask = self._transform(Image.open(file), tv_tensors.Mask(Image.open(self._masks / f"{file.stem}.png")))
        return image, mask[0].long()


class Unet(lightning.LightningModule):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.model, self.void = smp.Unet(ENCODER, classes=classes), classes
        self.dice = smp.losses.DiceLoss("multiclass", ignore_index=self.void)
        self.miou = torchmetrics.JaccardIndex("multiclass", num_classes=classes, ignore_index=self.void)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        logits, mask = self.model(batch[0]), batch[1]
        return torch.nn.functional.cross_entropy(logits, mask, ignore_index=self.void) + self.dice(logits, mask)

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        self.miou.update(self.model(batch[0]), batch[1])
        self.log("val/miou", self.miou)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), LR)
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, int(self.trainer.estimated_stepping_batches))
        return [optimizer], [{"scheduler": cosine, "interval": "step"}]


def main(root: Path, accelerator: str, figures: str) -> None:
    lightning.seed_everything(0)
    classes = len((root / "classes.txt").read_text().split()) - 1  # the last is void
    train, val = (Masks(root, split, void=classes) for split in ("train", "val"))
    trainer = lightning.Trainer(
        accelerator=accelerator,
        devices=1,
        max_epochs=EPOCHS,
        check_val_every_n_epoch=EPOCHS,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        callbacks=[TrainingClock(figures)],
    )
    trainer.fit(Unet(classes), DataLoader(train, BATCH_SIZE, shuffle=True), DataLoader(val, BATCH_SIZE))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
