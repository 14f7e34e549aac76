"""A rank's passes grow while its GPU has room, and shrink when it runs out of memory."""

from pathlib import Path

import pytest
import torch

from detfit import cli
from detfit.distributed import collectives
from detfit.doctor.comparing import deviations
from detfit.errors import is_out_of_memory
from detfit.training import fit
from detfit.training.guards.out_of_memory import OutOfMemoryGuard
from harness import checkpoint, fault, rows, run
from tests.helpers import initial_weights, tiny_config

RUN = Path("run")


def shrinks():
    return [row for row in rows(RUN, "system.jsonl") if row["event"] == "out_of_memory"]


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.variant)])
def test_failures_at_random_on_single_ranks_change_nothing_but_the_rounding(tiny, ranks):
    command = (*tiny, "batch_size=14", "epochs=5", "val.every_epochs=5", "optim=sgd")
    run(*command, "run_dir=unbroken")
    output = run(*command, *fault("ShortOfMemory", probability=0.4), f"trainer.devices={ranks}", "run_dir=run").output
    assert all(f"planted in {where}" in output for where in ("forward", "backward", "validation"))
    assert {row["rank"] for row in shrinks()} == set(range(ranks)) and "ran out of memory on" in report()
    found = deviations(RUN, Path("unbroken"), initial_weights())
    assert found["steps"] == 0 and all(value < 1e-3 for value in found.values()), found
    assert rows(RUN)[-1]["val/bbox_ar100"] == pytest.approx(rows(Path("unbroken"))[-1]["val/bbox_ar100"], abs=0.01)


def report():
    return (RUN / "report.html").read_text()


def test_under_a_real_cap_the_passes_shrink_and_the_larger_size_is_tried_again(tiny):
    cap = fault("MemoryCap", megabytes=2000, images=2.9)
    run(*tiny, *cap, "epochs=7", "val.every_epochs=7", "run_dir=run")
    assert [(row["step"], row["pass_size"]) for row in shrinks()] == [(1, 2), (22, 2)]
    assert checkpoint(RUN)["global_step"] == 28


def test_one_image_that_does_not_fit_is_named(tiny):
    output = run(*tiny, *fault("MemoryCap", megabytes=2000, images=0.9), "trainer.devices=2", expect=1).output
    assert "on the train images train/train_" in output and "One image at a time is already too much" in output


def with_room_on_rank_0(arguments):
    """As if on two GPUs, of which the first has room for six times its peak, and the second is full."""

    class Telling(OutOfMemoryGuard):
        def passes(self, item, split):
            passes = super().passes(item, split)
            print(f"rank {collectives.rank()}, {split}: {[len(batch) for batch in passes]}", flush=True)
            return passes

    fit.OutOfMemoryGuard = lambda *given: Telling(*given[:-1], lambda: 1 if collectives.rank() else 6)
    cli.main(arguments)


def test_passes_grow_on_the_rank_that_has_room_and_change_nothing_but_the_rounding(tiny):
    command = (*tiny, "batch_size=14", "epochs=3", "val.every_epochs=3", "optim=sgd")
    run(*command, "run_dir=unbroken")
    output = run(*command, "trainer.devices=2", "run_dir=run", main=f"{__name__}:with_room_on_rank_0").output
    sizes = ("rank 0, train: [4, 3]", "rank 0, train: [7]", "rank 1, train: [4, 3]")
    assert [output.count(line) for line in sizes] == [1, 2, 3]
    assert [row["pass_size"] for row in rows(RUN, "system.jsonl") if row["event"] == "larger_passes"] == [7]
    found = deviations(RUN, Path("unbroken"), initial_weights())
    assert all(value < 1e-3 for value in found.values()), found


@pytest.mark.parametrize("setting", ["micro_batch_size=4", "exact=true", "loss_group_size=2", "batch_norm=live"])
def test_passes_do_not_grow_where_their_size_is_set_or_changes_the_result(setting):
    assert OutOfMemoryGuard(tiny_config(), {}, None, lambda: 100).grows
    assert not OutOfMemoryGuard(tiny_config(setting), {}, None, lambda: 100).grows


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED", True),
        ("GET was unable to find an engine to execute this computation", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("cuDNN error: CUDNN_STATUS_BAD_PARAM", False),
    ],
)
def test_each_librarys_words_for_it_are_known(words, expected):
    assert is_out_of_memory(RuntimeError(words)) == expected


def telling_of_the_cache(arguments):
    torch.cuda.empty_cache = lambda: print("emptied the cache", flush=True)
    cli.main(arguments)


def test_the_cache_is_emptied_before_each_retry(tiny):
    trouble = fault("ShortOfMemory", probability=1)
    output = run(*tiny, *trouble, "epochs=1", main=f"{__name__}:telling_of_the_cache").output
    events = [line.split()[0] for line in output.splitlines() if line.startswith(("planted in", "emptied"))]
    assert "planted in validation" in output and "planted planted" not in " ".join(events)
