"""Fine-tunes torchvision's Mask R-CNN in an ordinary LightningModule. Four names come from detfit.

python train.py DATA                            # kill -TERM saves it, and stops it
python train.py DATA --devices 3 --resume last  # at the next unseen sample
python train.py DATA --score runs/own_module/checkpoints/last.ckpt
"""

import argparse
from pathlib import Path

import lightning as L
import timm
import torch
from torchvision.datasets import CocoDetection, wrap_dataset_for_transforms_v2
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.transforms import v2

from detfit.lightning import CocoAP, GlobalBatchLoader, MemoryGuard, SafeDDP


class Segmenter(L.LightningModule):
    def __init__(self, class_count, image_size=256, lr=0.01):
        super().__init__()
        # Live BatchNorm would take its statistics from each rank's share of a step.
        body = timm.layers.freeze_batch_norm_2d(timm.create_model("resnet18.a1_in1k", pretrained=True))
        backbone = BackboneWithFPN(body, {f"layer{n + 1}": str(n) for n in range(4)}, [64, 128, 256, 512], 64)
        light = {"box_batch_size_per_image": 32, "rpn_post_nms_top_n_test": 100, "box_detections_per_img": 20}
        self.model = MaskRCNN(backbone, class_count, min_size=image_size, max_size=image_size, **light)
        self.lr, self.ap = lr, CocoAP(iou_type=("bbox", "segm"))

    def training_step(self, batch, _):
        loss = sum(self.model(*batch).values())
        self.log("train/loss", loss, prog_bar=True, sync_dist=True)
        return loss

    def validation_step(self, batch, _):
        self.ap.update(self.model(batch[0]), batch[1])

    def on_validation_epoch_end(self):
        scores = self.ap.compute()
        self.log_dict({"val/box_ap": scores["bbox_map"], "val/mask_ap": scores["segm_map"]}, sync_dist=True)
        self.ap.reset()

    def configure_optimizers(self):
        self.model.backbone.body.conv1.requires_grad_(False)  # after DDP's wrap, which stock `ddp` does not survive
        optimizer = torch.optim.SGD(self.parameters(), self.lr, momentum=0.9, weight_decay=5e-4)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.lr, steps, cycle_momentum=False)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Coco(torch.utils.data.Dataset):
    """Labels count from 1, because 0 is the background."""

    def __init__(self, root, split):
        flip = v2.RandomHorizontalFlip(0.5 if split == "train" else 0)
        steps = v2.Compose([v2.ToImage(), flip, v2.ToDtype(torch.float32, scale=True), v2.ToPureTensor()])
        coco = CocoDetection(root / split, root / f"annotations/instances_{split}.json", transforms=steps)
        self.samples = wrap_dataset_for_transforms_v2(coco, ("boxes", "labels", "masks"))
        self.category_ids = torch.tensor(sorted(coco.coco.cats))

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        image, target = self.samples[index]
        if "labels" not in target:
            masks = torch.zeros(0, *image.shape[1:], dtype=torch.uint8)
            target = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.long), "masks": masks}
        return image, target | {"labels": torch.searchsorted(self.category_ids, target["labels"]) + 1}


def as_lists(samples):
    return [list(column) for column in zip(*samples, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="holds train/, val/ and annotations/instances_{train,val}.json")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--resume", help="a checkpoint, or last")
    parser.add_argument("--score", help="a checkpoint to validate, in place of training")
    options = parser.parse_args()

    L.seed_everything(0)
    train = GlobalBatchLoader(Coco(options.data, "train"), batch_size=4, shuffle=True, collate_fn=as_lists)
    # One image at a time: torchvision pads a batch to its largest image, which moves the predictions.
    val = torch.utils.data.DataLoader(Coco(options.data, "val"), batch_size=1, collate_fn=as_lists)
    module = Segmenter(len(train.dataset.category_ids) + 1)
    trainer = L.Trainer(
        devices=options.devices,
        strategy=SafeDDP(),
        callbacks=[MemoryGuard(), L.pytorch.callbacks.ModelCheckpoint("runs/own_module/checkpoints", save_last=True)],
        max_epochs=options.epochs,
        gradient_clip_val=5,
        log_every_n_steps=4,
        default_root_dir="runs/own_module",
    )
    if options.score:
        trainer.validate(module, val, ckpt_path=options.score)
    else:
        trainer.fit(module, train, val, ckpt_path=options.resume)


if __name__ == "__main__":
    main()
