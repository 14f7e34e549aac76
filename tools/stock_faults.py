"""Shows stock Lightning's wrong behaviour beside detfit's, for each guarantee, on CPU ranks.

Each `stock_*` function is a whole reproduction. One that takes a strategy runs again, unchanged, under `SafeDDP`. Name
cases as arguments to run only those.
"""

import inspect
import json
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import BackboneFinetuning
from torch.utils.data import DataLoader

from detfit.datasets.demo import write_shapes
from detfit.lightning import SafeDDP
from detfit.structures.batches import Instances
from harness import TINY, checkpoint, distance, fault, rows, run

PATIENCE_SECONDS = 15
STRATEGIES = {"stock": lambda: "ddp_fork", "SafeDDP": lambda: SafeDDP(hang_seconds=5, start_method="fork")}


class Toy(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        seed_everything(0)
        self.backbone, self.head = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)

    def training_step(self, x, _):
        return (self.head(self.backbone(x)) - 3 * x).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)

    def train_dataloader(self):
        return DataLoader(torch.linspace(0, 1, 24)[:, None], batch_size=2, shuffle=True)


def trainer(ranks: int, strategy="ddp_fork", **options) -> Trainer:
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(accelerator="cpu", devices=ranks, strategy=strategy, **quiet, **{"max_epochs": 3} | options)


def saved_step(done: Trainer) -> int:
    return torch.load(done.checkpoint_callback.best_model_path, weights_only=True)["global_step"]


def stock_same_result() -> str:
    found = []
    for ranks in (1, 2):
        (done := trainer(ranks)).fit(model := Toy())
        found.append(f"{ranks} ranks: {saved_step(done)} steps, weight {model.head.weight.item():.4f}")
    return "; ".join(found)


def stock_resume() -> str:
    (first := trainer(1, max_epochs=1)).fit(Toy())
    (second := trainer(2)).fit(Toy(), ckpt_path=first.checkpoint_callback.best_model_path)
    return f"a 36-step run, moved from 1 rank to 2 after its first epoch, ends at step {saved_step(second)}"


def stock_unused_layer(strategy) -> str:
    (model := Toy()).spare = torch.nn.Linear(1, 1)
    trainer(2, strategy()).fit(model)
    return "trained"


def stock_unfreezing(strategy) -> str:
    class Compares(Toy):
        def configure_optimizers(self):
            return torch.optim.SGD(self.head.parameters(), 0.05)

        def on_train_epoch_end(self):
            first, second = self.all_gather(self.backbone.weight)
            self.log("apart", (first - second).abs().sum())

    (done := trainer(2, strategy(), callbacks=[BackboneFinetuning(1)])).fit(Compares())
    return f"the ranks' weights are {done.callback_metrics['apart']:.5f} apart"


def stock_unequal_batches(strategy) -> str:
    class Unequal(Toy):
        def train_dataloader(self):
            return DataLoader(torch.rand(3 + 2 * self.global_rank, 1))

    trainer(2, strategy(), use_distributed_sampler=False).fit(Unequal())
    return "trained"


def stock_sigterm(strategy) -> str:
    class Preempted(Toy):
        def on_before_backward(self, _):
            if self.global_step == 3 and self.global_rank == 1:
                signal.raise_signal(signal.SIGTERM)

    with suppress(Exception):
        trainer(2, strategy()).fit(Preempted())
    return f"checkpoints after a signal in step 4: {[path.name for path in Path().rglob('*.ckpt')]}"


def stock_freezing(strategy) -> str:
    class FreezesLate(Toy):
        def configure_optimizers(self):
            self.backbone.requires_grad_(False)
            return super().configure_optimizers()

    trainer(1, strategy()).fit(FreezesLate())
    trainer(2, strategy()).fit(FreezesLate())
    return "trained"


def stock_whole_validation(strategy) -> str:
    class Scores(Toy):
        def validation_step(self, correct, _):
            self.log("accuracy", correct.mean(), sync_dist=True)

    one_of_five = DataLoader(torch.tensor([1.0, 0, 0, 0, 0]))
    found = {n: trainer(n, strategy()).validate(Scores(), one_of_five, verbose=False)[0] for n in (1, 2)}
    return "; ".join(f"{n} ranks: accuracy {logged['accuracy']:.3f}" for n, logged in found.items())


def stock_true_metrics(strategy) -> str:
    class LogsByRank(Toy):
        def validation_step(self, *_):
            self.log(*(("a", 1.0) if self.global_rank == 0 else ("b", 2.0)), sync_dist=True, batch_size=1)

    (logged,) = trainer(2, strategy()).validate(LogsByRank(), DataLoader([0, 0]), verbose=False)
    return f"rank 0 logs a=1 and rank 1 logs b=2: {logged}"


def stock_right_device() -> str:
    class GathersBoxes(Toy):
        def validation_step(self, *_):
            self.all_gather(torch.ones(2, 4) if self.global_rank == 0 else torch.tensor([]))

    trainer(2).validate(GathersBoxes(), DataLoader([0, 0]))
    return "gathered"


def stock_no_silent_hang(strategy) -> str:
    class StuckLoader(Toy):
        def train_dataloader(self):
            time.sleep(600 * self.global_rank)
            return super().train_dataloader()

    trainer(2, strategy()).fit(StuckLoader())
    return "trained"


def stock_flat_memory() -> str:
    kept = []

    class Leaks(Toy):
        def on_train_batch_end(self, *_):
            kept.append(b"x" * 8 * 2**20)

    trainer(1, max_epochs=6).fit(Leaks())
    return "a leak of 8 MB a step goes by without a word"


class Detfit:
    """The same situations in detfit, with a tiny Mask R-CNN."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        write_shapes(folder / "data", train=24, val=5)

    def train(self, name: str, ranks: int, *settings: str, expect: int = 0) -> tuple[Path, str]:
        run_dir = self.folder / name
        base = [
            *TINY,
            f"data.root={self.folder / 'data'}",
            "epochs=1",
            f"run_dir={run_dir}",
            f"trainer.devices={ranks}",
        ]
        return run_dir, run("train", *base, *settings, expect=expect).output

    def same_result(self) -> str:
        ends = [checkpoint(self.train(f"same-{n}", n, "exact=true", "micro_batch_size=1")[0]) for n in (1, 2)]
        apart = distance(*(end["state_dict"] for end in ends))
        return f"{ends[0]['global_step']} and {ends[1]['global_step']} steps; exact weights are {apart} apart"

    def resume(self) -> str:
        self.train("resume", 1, "epochs=6", "stop_at_step=12")
        run_dir, _ = self.train("resume", 2, "epochs=6", "resume=auto")
        return f"the same move ends at step {checkpoint(run_dir)['global_step']}"

    def freezing(self) -> str:
        return f"trains {checkpoint(self.train('frozen', 2, 'backbone.freeze=all')[0])['global_step']} steps on 2 ranks"

    def whole_validation(self) -> str:
        run_dir, found = self.train("scored", 1, "epochs=8")[0], []
        for ranks in (1, 2):
            run("eval", f"checkpoint={run_dir}", f"trainer.devices={ranks}", f"run_dir={run_dir}-{ranks}")
            metrics = json.loads(Path(f"{run_dir}-{ranks}", "metrics.json").read_text())
            found.append(f"{ranks} ranks: {metrics['images']} images, AP50 {metrics['bbox_ap50']:.6f}")
        return "; ".join(found)

    def true_metrics(self) -> str:
        row = rows(self.train("keys", 2, *fault("RankKeys"))[0])[0]
        return str({key: row[key] for key in "ab"})

    def right_device(self) -> str:
        full = Instances(torch.ones(2, 4), torch.ones(2, dtype=torch.long)).to("meta")
        return f"no objects are {tuple(full[:0].boxes.shape)} on {full[:0].boxes.device}; ranks gather rows"

    def no_silent_hang(self) -> str:
        output = self.train(
            "stuck", 2, "guards.hang_seconds=5", *fault("Trouble", what="hang", where="loader"), expect=1
        )[1]
        return re.search(r"Rank 1 is stuck.*", output)[0]

    def flat_memory(self) -> str:
        output = self.train("leak", 1, "epochs=12", *fault("Leak", where="step", rank=0, megabytes=8))[1]
        return re.search(r"Memory is growing.*minutes\.", output)[0]


def observe(case: Callable[[], str], folder: Path) -> str:
    """Run a stock case in a process group of its own, since it may crash or hang."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    log = Path(tempfile.mkdtemp(dir=folder), "output")

    def isolated() -> None:
        os.setsid()
        os.chdir(log.parent)
        for stream in (1, 2):
            os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
        try:
            sender.send(case())
        except Exception as error:
            sender.send(f"ends with: {str(error).strip().splitlines()[-1][:150]}")

    process = multiprocessing.get_context("fork").Process(target=isolated)
    process.start()
    result = (
        receiver.recv()
        if receiver.poll(PATIENCE_SECONDS)
        else f"still waiting after {PATIENCE_SECONDS} s, without a word"
    )
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.join()
    said = dict.fromkeys(re.findall(r"SafeDDP: .*?\.(?= |$)|Rank \d is .*", log.read_text(), re.MULTILINE))
    return "\n           ".join([result, *said])


def main() -> None:
    torch.set_num_threads(1)
    cases = {name.removeprefix("stock_"): case for name, case in globals().items() if name.startswith("stock_")}
    with tempfile.TemporaryDirectory() as folder:
        ours = Detfit(Path(folder))
        for name in sys.argv[1:] or cases:
            print(name, flush=True)
            sides = {"stock": cases[name]}
            if inspect.signature(cases[name]).parameters:
                sides = {side: partial(cases[name], strategy) for side, strategy in STRATEGIES.items()}
            for side, case in sides.items():
                print(f"  {side + ':':9}{observe(case, Path(folder))}", flush=True)
            if hasattr(ours, name):
                print(f"  detfit:  {getattr(ours, name)()}", flush=True)


if __name__ == "__main__":
    main()
