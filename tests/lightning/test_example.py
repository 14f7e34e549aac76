"""What a user of `detfit.lightning` alone meets first."""

import runpy
import sys
from functools import partialmethod
from pathlib import Path

import lightning.pytorch as pl
import timm
import torch

from tests.lightning.ranks import on_ranks

EXAMPLE = Path(__file__).parents[2] / "examples/own_module/train.py"


def run_example(data):
    """In a process of its own, so nothing here needs undoing."""
    create = timm.create_model
    timm.create_model = lambda name, pretrained: create(name)
    pl.Trainer.__init__ = partialmethod(pl.Trainer.__init__, limit_train_batches=1, num_sanity_val_steps=0)
    example = runpy.run_path(str(EXAMPLE))
    example["Segmenter"].__init__.__defaults__ = (32, 0.01)
    sys.argv = ["train.py", str(data), "--epochs=1"]
    example["main"]()


def test_the_example_trains_and_validates_with_empty_images_and_gaps_in_ids(shapes):
    _, output = on_ranks(1, run_example, shapes)
    assert torch.load("runs/own_module/checkpoints/last.ckpt")["global_step"] == 1
    assert "frozen: model.backbone.body.conv1.weight" in output
