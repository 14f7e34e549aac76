"""Under `SafeDDP` a job neither hangs in silence nor dies unsaved, whatever launched it."""

import os
import re
import signal
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader, IterableDataset

from detfit.errors import DetfitError
from detfit.lightning import GlobalBatchLoader, MemoryGuard, SafeDDP
from harness import bare_environment, free_port, run, srun, torchrun
from tests.helpers import write_text
from tests.lightning import plain_script
from tests.lightning.ranks import on_ranks, start, trainer

SCRIPT = f"{plain_script.__name__}:main"


class Toy(pl.LightningModule):
    def __init__(self, stuck_in: str = "", rank: int = 1):
        super().__init__()
        self.layer, self.stuck_in, self.stuck_rank = torch.nn.Linear(1, 1), stuck_in, rank

    def visit(self, hook):
        if hook == self.stuck_in and self.global_rank == self.stuck_rank:
            time.sleep(600)

    def train_dataloader(self):
        self.visit("train_dataloader")
        return DataLoader(torch.rand(12, 1))

    def training_step(self, x, _):
        self.visit("training_step")
        return self.layer(x).mean()

    def on_validation_epoch_end(self):
        self.visit("on_validation_epoch_end")

    def validation_step(self, *_):
        time.sleep(0.5 * (self.stuck_in == "slow" and self.global_rank == self.stuck_rank))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit_stuck(hook, rank):
    fitting = trainer(SafeDDP(hang_seconds=3), max_epochs=1, num_sanity_val_steps=0)
    fitting.fit(Toy(hook, rank), val_dataloaders=DataLoader(range(18)))


@pytest.mark.parametrize(
    ("hook", "rank"), [("train_dataloader", 1), ("training_step", 2), ("on_validation_epoch_end", 0)]
)
def test_a_stuck_rank_is_named_with_its_hook_and_stack_and_the_job_ends(hook, rank):
    outcomes, _ = start(3, fit_stuck, hook, rank)
    output = "".join(outcome.output for outcome in outcomes)
    assert [outcome.code for outcome in outcomes] == [1, 1, 1]
    assert re.findall(r"Rank (\d) is \w+ \(phase: (?:Toy\.)?(\w+);", output) == [(str(rank), hook)]
    assert "time.sleep(600)" in output and "raise hang_seconds" in output


def fit_stuck_with_a_timeout():
    trainer(SafeDDP(timeout=timedelta(seconds=20)), max_epochs=1, limit_val_batches=0).fit(Toy("training_step"))


def test_by_default_a_stuck_rank_is_named_just_before_the_timeout():
    waiting, stuck = start(2, fit_stuck_with_a_timeout)[0]
    assert (waiting.code, stuck.code) == (1, 1) and "Rank 1 is stuck" in waiting.output + stuck.output


def test_a_slow_shard_is_no_hang():
    assert on_ranks(2, fit_stuck, "slow", 1)[0] == [None, None]


class FailsWhileAnotherWaits(Toy):
    def training_step(self, *_):
        if self.global_rank == 1:
            raise ZeroDivisionError
        time.sleep(600)  # as in NCCL, which does not notice that a peer is gone


class SlowToEnd(pl.Callback):
    def on_exception(self, *_):
        time.sleep(4)
        print("ended in its own time")


def fit_failing():
    trainer(SafeDDP(), max_epochs=1, limit_val_batches=0, callbacks=[SlowToEnd()]).fit(FailsWhileAnotherWaits())


def test_one_ranks_failure_ends_the_others_within_seconds():
    (waiting, failed), _ = start(2, fit_failing)
    assert (waiting.code, failed.code) == (1, 1) and waiting.seconds < 20
    assert "Rank 0 ends because another rank failed" in waiting.output
    assert "ended in its own time" in failed.output and "ZeroDivisionError" in failed.output


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(torch.rand(self.count, 1))


def fit_unequal():
    messages, rank = [], int(os.environ["SLURM_PROCID"])
    for data in (torch.rand(3 + 2 * rank, 1), Stream(3 + 2 * rank)):
        with pytest.raises(Exception, match="different numbers of training batches") as caught:
            trainer(SafeDDP(30), max_epochs=1, use_distributed_sampler=False).fit(Loaderless(), DataLoader(data))
        messages.append(re.search(r"for ever: (.*?)\. ", str(caught.value))[1])
    return messages


class Loaderless(Toy):
    train_dataloader = pl.LightningModule.train_dataloader


def test_different_numbers_of_batches_are_named_on_every_rank():
    expected = ["rank 0 has 3, rank 1 has 5", "rank 0 has 3, rank 1 has more than 3"]
    assert on_ranks(2, fit_unequal)[0] == [expected] * 2


def assert_saved_and_resumable(output, name):
    assert output.count(f"stopped by {name}. Saved at step 6. Go on with ckpt_path=") == 1, output
    assert "Traceback" not in output
    run(1, "last", main=SCRIPT)
    trainer("auto", max_epochs=3).fit(unbroken := plain_script.Module())
    torch.testing.assert_close(torch.load("weights.pt"), unbroken.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.slow
def test_sigterm_under_lightnings_launcher_with_nothing_of_the_trainer_loaded():
    env = bare_environment() | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, plain_script.__file__, "2"], capture_output=True, text=True, env=env, timeout=200
    )
    assert done.returncode == 143, done.stderr
    assert_saved_and_resumable(done.stderr, "SIGTERM")
    loaded = set(done.stdout.split())
    assert "detfit.plugins.strategy" in loaded
    assert not loaded & {
        "hydra",
        "timm",
        "detfit.config",
        "detfit.datasets",
        "detfit.models",
        "detfit.training",
        "hotcoco",
    }


def test_sigterm_under_torchrun():
    with torchrun(
        "--nproc-per-node=2", f"--master-port={free_port()}", script=plain_script.__file__, arguments=[2]
    ) as job:
        output = job.wait().output
    assert re.search(r"exitcode *: 143", output)
    assert_saved_and_resumable(output.partition("exitcode")[0], "SIGTERM")


def test_sigusr1_under_slurm_also_requeues(tmp_path):
    write_text(tmp_path / "bin/scontrol", '#!/bin/sh\necho "$@" >> requeued').chmod(0o755)
    env = {"STOP_SIGNAL": str(signal.SIGUSR1.value), "PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    outcomes = srun([3], [3], [3], main=SCRIPT, env=env)
    assert [outcome.code for outcome in outcomes] == [143] * 3
    assert Path("requeued").read_text() == "requeue 1\n" and Path("hpc_ckpt_1.ckpt").exists()
    assert_saved_and_resumable("".join(outcome.output for outcome in outcomes), "SIGUSR1")


def fit_from_a_command_line():
    sys.argv = ["script"]
    quiet = ["--trainer.max_steps=2", "--trainer.logger=false", "--trainer.accelerator=cpu", "--trainer.num_nodes=2"]
    strategies = [
        ["--trainer.strategy=safe_ddp"],
        ["--trainer.strategy=detfit.lightning.SafeDDP", "--trainer.strategy.hang_seconds=77"],
    ]
    trainers = [LightningCLI(Toy, args=["fit", *quiet, *own], save_config_callback=None).trainer for own in strategies]
    return [(type(fitted.strategy), fitted.strategy.hang_seconds, fitted.global_step) for fitted in trainers]


def test_lightning_cli_takes_it_by_name_and_by_class():
    assert on_ranks(2, fit_from_a_command_line)[0] == [[(SafeDDP, 1795, 2), (SafeDDP, 77, 2)]] * 2


class Leaks(Loaderless):
    kept = ()

    def on_train_batch_end(self, *_):
        self.kept += (b"x" * 8 * 2**20 * (self.global_rank == self.trainer.world_size - 1),)


def leak():
    loader = GlobalBatchLoader(torch.rand(120, 1), 2)
    trainer(SafeDDP(30), max_epochs=1, callbacks=[MemoryGuard()]).fit(Leaks(), loader)
    trainer("ddp", max_epochs=1, callbacks=[MemoryGuard(limit_mb=1)]).fit(Leaks(), loader)


def test_the_memory_guard_names_a_leak_and_saves_at_the_limit_under_any_strategy():
    outcomes, _ = start(2, leak)
    assert re.findall(r"growing steadily in (.*?), by", outcomes[0].output + outcomes[1].output) == ["rank 1"]
    assert all("Memory is nearly full" in outcome.output and outcome.code == 1 for outcome in outcomes)
    assert torch.load("last.ckpt")["global_step"] == 1


def test_the_memory_guard_on_one_device():
    with pytest.raises(Exception, match=r"Memory is nearly full on node 0.*Saved at step 1\."):
        trainer("auto", max_epochs=1, callbacks=[MemoryGuard(limit_mb=1)]).fit(Toy())


class Signalled(Toy):
    def on_train_batch_end(self, *_):
        if self.global_step == 8:
            signal.raise_signal(signal.SIGTERM)


def stop_with(cause, **saving):
    options = {"max_epochs": 2, "limit_val_batches": 0, "limit_train_batches": 5, "enable_checkpointing": True}
    guards = [MemoryGuard(limit_mb=1)] if cause == "memory" else []
    with pytest.raises((SystemExit, DetfitError)):
        trainer(SafeDDP(30), callbacks=[ModelCheckpoint("shared", **saving), *guards], **options).fit(Signalled())


def stop_twice():
    stop_with("signal")
    stop_with("memory")


def test_another_runs_last_checkpoint_is_never_overwritten():
    other = write_text(Path("shared/last.ckpt"), "another run's")
    on_ranks(2, stop_twice)
    assert other.read_bytes() == b"another run's"
    assert [torch.load(f"shared/last-v{n}.ckpt")["global_step"] for n in (1, 2)] == [8, 1]


def stop_with_save_last():
    stop_with("signal", save_last=True)


def test_the_runs_own_last_checkpoint_is_brought_up_to_date():
    on_ranks(2, stop_with_save_last)
    assert {path.name: torch.load(path)["global_step"] for path in Path("shared").glob("last*")} == {"last.ckpt": 8}
