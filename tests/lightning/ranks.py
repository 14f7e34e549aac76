"""Runs a test's function on real gloo ranks, with SLURM's variables."""

import os
import pickle
import pkgutil
import tempfile
from pathlib import Path

import lightning.pytorch as pl
import torch
from lightning.pytorch.loops import utilities

from harness import srun


def trainer(strategy, **options):
    ranks = int(os.environ.get("SLURM_NTASKS", 1))
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return pl.Trainer(accelerator="cpu", devices=1, num_nodes=ranks, strategy=strategy, **quiet | options)


def start(ranks, function, *arguments, **options):
    """Each rank's outcome, and what the function returned there."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "arguments").write_bytes(pickle.dumps(arguments))
        task = (f"{function.__module__}:{function.__name__}", folder)
        outcomes = srun(*[task] * ranks, main=f"{__name__}:main", **options)
        return outcomes, [torch.load(path, weights_only=False) for path in sorted(Path(folder).glob("*.pt"))]


def on_ranks(ranks, function, *arguments):
    """What the function returns on each rank, and all output."""
    outcomes, results = start(ranks, function, *arguments)
    output = "".join(outcome.output for outcome in outcomes)
    assert [outcome.code for outcome in outcomes] == [0] * ranks, output
    return results, output


def main(arguments):
    function, folder = arguments
    # `validate`, `test` and `predict` then run in inference mode, as on NCCL. On gloo they would not.
    assert callable(utilities._distributed_is_initialized)
    utilities._distributed_is_initialized = lambda: False
    result = pkgutil.resolve_name(function)(*pickle.loads(Path(folder, "arguments").read_bytes()))
    torch.save(result, Path(folder, f"{os.environ['SLURM_PROCID']}.pt"))
