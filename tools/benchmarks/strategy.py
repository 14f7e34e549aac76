"""What `SafeDDP` costs a plain LightningModule."""

import os
import statistics
import time
from collections.abc import Iterator

import timm
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.utils.data import DataLoader

from benchmarks.measuring import Options, at_most
from detfit.lightning import SafeDDP
from harness import free_port

STEPS, WARM_UP_STEPS, IMAGES_PER_RANK, IMAGE_SIZE = 8, 2, 4, 96
TURNS_PER_REPEAT = 4
STOCK = {False: "ddp", True: "ddp_find_unused_parameters_true"}


class Classifier(LightningModule):
    def __init__(self, has_unused: bool) -> None:
        super().__init__()
        self.network = timm.create_model("resnet18", num_classes=10)
        self.unused = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4 * has_unused)))

    def training_step(self, images, _):
        self.log("loss", loss := self.network(images).square().mean(), sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3, 0.9)


class StepTimes(Callback):
    def __init__(self) -> None:
        self.starts: list[float] = []

    def on_train_batch_start(self, trainer, module, *_) -> None:
        if module.device.type == "cuda":
            torch.cuda.synchronize()
        self.starts.append(time.perf_counter())

    def seconds(self) -> list[float]:
        return torch.tensor(self.starts[WARM_UP_STEPS:], dtype=torch.float64).diff().tolist()


def _fit_in_turns(rank: int, options: Options, ranks: int, port: int, results) -> None:
    """Many short fits in the same processes, because the difference is smaller than a machine's drift."""
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    loader = DataLoader(torch.rand(STEPS * IMAGES_PER_RANK * ranks, 3, IMAGE_SIZE, IMAGE_SIZE), IMAGES_PER_RANK)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    seconds: dict[tuple[bool, bool], list[float]] = {}
    for turn in range(options.repeats * TURNS_PER_REPEAT):
        for has_unused, stock in STOCK.items():
            for is_safe in (turn % 2 == 0, turn % 2 == 1):
                chosen = {"strategy": SafeDDP() if is_safe else stock, "callbacks": [times := StepTimes()]}
                trainer = Trainer(accelerator=options.accelerator, devices=ranks, max_epochs=1, **chosen, **quiet)
                trainer.fit(Classifier(has_unused), loader)
                seconds.setdefault((has_unused, is_safe), []).extend(times.seconds())
    if rank == 0:
        results.put({side: statistics.median(steps) for side, steps in seconds.items()})


def safe_ddp(options: Options) -> Iterator[str]:
    """seconds a step of a ResNet-18 in a plain module, under stock DDP and under SafeDDP, on two ranks or more"""
    ranks, results = max(options.devices, 2), torch.multiprocessing.get_context("spawn").SimpleQueue()
    torch.multiprocessing.spawn(_fit_in_turns, (options, ranks, free_port(), results), ranks)
    seconds = results.get()
    for (has_unused, stock), target in zip(STOCK.items(), (1.03, 1), strict=True):
        theirs, ours = seconds[has_unused, False], seconds[has_unused, True]
        yield f"{stock} {theirs:.4f} s, SafeDDP {ours:.4f} s: ratio {at_most(ours / theirs, target)}"
