"""The guarantees over NCCL, on one GPU and on two."""

import os
import re
import signal
from functools import partial

import pytest

import harness
from detfit.cli import main
from detfit.distributed.topology import Topology
from detfit.jobs import runner
from harness import Command, checkpoint, differences, distance, fault, rows
from tests.helpers import initial_weights

pytestmark = pytest.mark.cuda
two_gpus = pytest.mark.cuda(gpus=2)
ON_GPUS = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0,1"), "NVIDIA_TF32_OVERRIDE": "0"}
RANKS = [1, pytest.param(2, marks=two_gpus)]
run = partial(harness.run, env=ON_GPUS)


@pytest.fixture(scope="module")
def on_one_gpu(exact, made_once):
    return made_once("on_one_gpu", lambda run_dir: run(*exact, "trainer.devices=1", f"run_dir={run_dir}"))


def sharing_a_gpu(arguments):
    runner.find_topology = lambda _: Topology(ranks=2, local_ranks=2, nodes=1, gpus=(0, 0))
    main(arguments)


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("precision", ["auto", "16-mixed"])
def test_ranks_train_on_their_own_gpus_over_nccl_without_a_warning_of_streams(tiny, tmp_path, ranks, precision):
    settings = f"trainer.devices={ranks}", f"trainer.precision={precision}", "run_dir=run"
    output = run(*tiny, *fault("ShowSetting"), *settings).output
    for rank in range(ranks):
        assert f"rank {rank} of {ranks} on cuda:{rank}: spawn, nccl, inference mode" in output
    assert "AccumulateGrad" not in output
    assert "val/segm_ap" in rows(tmp_path / "run")[-1]


@pytest.mark.parametrize("ranks", RANKS)
def test_an_exact_run_that_is_stopped_and_resumed_has_the_bits_of_one_gpu(exact, on_one_gpu, tmp_path, ranks):
    run(*exact, "trainer.devices=1", "stop_at_step=3", "run_dir=run")
    run("train", "resume=run", f"trainer.devices={ranks}")
    assert differences(tmp_path / "run", on_one_gpu) == []


def test_two_ranks_on_one_gpu_have_the_bits_of_one(exact, on_one_gpu, tmp_path):
    run(*exact, "run_dir=run", main=f"{__name__}:sharing_a_gpu")
    assert rows(tmp_path / "run", "system.jsonl")[0]["ranks"] == 2
    assert differences(tmp_path / "run", on_one_gpu) == []


@two_gpus
@pytest.mark.parametrize("batch_size", [5, 1], ids=["uneven shares", "an idle rank"])
def test_two_gpus_agree_with_one_to_rounding(tiny, tmp_path, batch_size):
    for ranks in (1, 2):
        run(*tiny, f"batch_size={batch_size}", "stop_at_step=3", f"trainer.devices={ranks}", f"run_dir={ranks}")
    one, two = (checkpoint(tmp_path / name)["state_dict"] for name in "12")
    assert distance(one, two) < 1e-2 * distance(initial_weights(), one)


@two_gpus
@pytest.mark.parametrize("micro_batch_size", [2, 9], ids=["uneven", "large"])
def test_two_gpus_score_as_one_does(trained, tmp_path, micro_batch_size):
    for ranks in (1, 2):
        settings = f"micro_batch_size={micro_batch_size}", f"trainer.devices={ranks}", f"run_dir={ranks}"
        run("eval", f"checkpoint={trained}", *settings)
    assert (tmp_path / "1/metrics.json").read_text() == (tmp_path / "2/metrics.json").read_text()


@pytest.mark.parametrize("ranks", RANKS)
def test_a_signal_to_the_group_saves(tiny, tmp_path, ranks):
    with Command(*tiny, "epochs=500", f"trainer.devices={ranks}", "run_dir=run", env=ON_GPUS) as job:
        job.wait_until(lambda: rows(tmp_path / "run"))
        job.signal_group(signal.SIGTERM)
        assert job.wait(30).code == 143
    assert checkpoint(tmp_path / "run")["global_step"] == rows(tmp_path / "run")[-1]["step"]


@two_gpus
def test_the_stuck_rank_is_named_and_not_the_one_that_waits_in_nccl(tiny):
    trouble = fault("Trouble", what="hang", where="step", nth=2)
    output = run(*tiny, *trouble, "trainer.devices=2", "guards.hang_seconds=20", expect=1).output
    assert re.findall(r"Rank (\d) is (?:stuck|silent)", output) == ["1"]


@pytest.mark.parametrize("where", ["set-up", "saving"])
def test_a_wait_for_a_hung_gpu_times_out(tiny, where):
    trouble = fault("Trouble", what="hang_gpu", where=where, rank=0)
    output = run(*tiny, *trouble, "trainer.devices=1", "guards.hang_seconds=20", expect=1).output
    assert f"Rank 0 is stuck (phase: {where};" in output


@two_gpus
@pytest.mark.parametrize("what", ["raise", "die"])
def test_under_slurm_a_rank_in_nccl_learns_of_a_failure_long_before_hang_seconds(tiny, what):
    task = (*tiny, *fault("Trouble", what=what, where="step", nth=2))
    waiting, _ = harness.srun(task, task, env=ON_GPUS, one_node=True)  # which allows them 90 s
    assert waiting.code == 1 and "The job hangs" not in waiting.output
