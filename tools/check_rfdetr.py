"""Trains and validates RF-DETR's own LightningModule on two CPU ranks, under stock DDP and under `SafeDDP`.

Run it in an environment with `pip install "rfdetr[train]" ./strategy`. The weights are random, and the images drawn.
"""

import json
import os
import socket
import sys
import tempfile
from pathlib import Path

import pytorch_lightning as pl
import torch
from PIL import Image, ImageDraw
from rfdetr.config import RFDETRNanoConfig, TrainConfig
from rfdetr.training import RFDETRDataModule, RFDETRModelModule, build_trainer

from detfit.pytorch_lightning import SafeDDP

IMAGES = {"train": 4, "valid": 5, "test": 1}  # five do not go evenly into two ranks
STRATEGIES = {
    "stock": lambda: pl.strategies.DDPStrategy(find_unused_parameters=True),
    "SafeDDP": SafeDDP,
    "SafeDDP, find_unused_parameters": lambda: SafeDDP(find_unused_parameters=True),
}


def write_dataset(root: Path) -> None:
    for split, count in IMAGES.items():
        (root / split).mkdir()
        coco = {"images": [], "annotations": [], "categories": [{"id": 0, "name": "box", "supercategory": "none"}]}
        for number in range(count):
            image, start = Image.new("RGB", (96, 96)), 8 * number
            ImageDraw.Draw(image).rectangle((start, start, start + 50, start + 50), "red")
            image.save(root / split / f"{number}.png")
            coco["images"].append({"id": number, "file_name": f"{number}.png", "height": 96, "width": 96})
            box = {"bbox": [start, start, 50, 50], "area": 2500, "iscrowd": 0}
            coco["annotations"].append({"id": number + 1, "image_id": number, "category_id": 0} | box)
        (root / split / "_annotations.coco.json").write_text(json.dumps(coco))


def fit(root: Path, name: str) -> tuple[torch.Tensor, dict[str, float]]:
    pl.seed_everything(0)
    model = RFDETRNanoConfig(pretrain_weights=None, num_classes=1, resolution=128, num_queries=20, num_select=20)
    small = {"epochs": 1, "batch_size": 1, "grad_accum_steps": 1, "num_workers": 0, "multi_scale": False}
    small["augmentation_backend"] = "torchvision"  # whose draws `seed_everything` fixes
    config = TrainConfig(
        dataset_dir=str(root), output_dir=str(root / name), tensorboard=False, compute_val_loss=True, **small
    )
    module, data = RFDETRModelModule(model, config), RFDETRDataModule(model, config)
    trainer = build_trainer(
        config, model, accelerator="cpu", devices=2, strategy=STRATEGIES[name](), limit_train_batches=3
    )
    trainer.fit(module, data)
    scores = trainer.validate(module, data, verbose=False)[0]
    return torch.nn.utils.parameters_to_vector(module.parameters()).detach(), scores


def compare(rank: int, root: Path, port: int) -> None:
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    results = {name: fit(root, name) for name in STRATEGIES}
    if rank == 0:
        for name, (weights, scores) in results.items():
            apart = (weights - results["stock"][0]).abs().max()
            print(f"{name}: weights at most {apart:.1e} from stock's; val/loss {scores['val/loss']:.6f}")
    for result in results.values():
        torch.testing.assert_close(result, results["stock"], rtol=1e-4, atol=1e-5)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as free:
        write_dataset(Path(folder))
        port = free.getsockname()[1]
        free.close()
        sys.exit(torch.multiprocessing.spawn(compare, (Path(folder), port), 2))
