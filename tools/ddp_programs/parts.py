"""What the programs are made of."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch.utils.data import DataLoader

PACKAGE = os.environ.get("LIGHTNING", "lightning")
pl = import_module("lightning.pytorch" if PACKAGE == "lightning" else PACKAGE)
ours = import_module(f"detfit.{PACKAGE}")

ONE, STOCK = "one device", "stock"
QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


@dataclass(frozen=True)
class Side:
    name: str
    ranks: int

    @property
    def strategy(self) -> Any:
        return ours.SafeDDP if self.name == "SafeDDP" else pl.strategies.DDPStrategy

    def trainer(self, ddp: dict[str, Any] | None = None, **options: Any) -> Any:
        """`ddp` holds the strategy's arguments."""
        strategy = "auto" if self.name == ONE else self.strategy(**ddp or {})
        defaults = QUIET | {"max_epochs": 2, "num_sanity_val_steps": 0, "strategy": strategy}
        return pl.Trainer(accelerator="cpu", devices=self.ranks, **defaults | options)


@dataclass(frozen=True)
class Program:
    function: Callable[[Side], object]
    like: str  # the side whose result SafeDDP has to give
    ranks: int = 2
    raises: bool = False
    forks: bool = False  # it starts its own ranks
    hangs_under: str | None = None

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def kind(self) -> str:
        return self.function.__module__.rpartition(".")[2]


PROGRAMS: list[Program] = []


def program(like: str, **options: Any) -> Callable[[Callable[[Side], object]], None]:
    return lambda function: PROGRAMS.append(Program(function, like, **options))


class Toy(pl.LightningModule):
    """Fits one weight to the mean of its numbers."""

    def __init__(self) -> None:
        super().__init__()
        self.weight, self.kept = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch, _):
        return (self.weight - batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def numbers(count: int, batch_size: int = 2, **options: Any) -> DataLoader:
    return DataLoader(torch.arange(float(count)), batch_size, **options)
