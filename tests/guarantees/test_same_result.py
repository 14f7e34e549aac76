"""Any number of ranks trains on the same samples, with the same schedule and objective."""

import shutil
from dataclasses import replace

import pytest
import torch

from detfit.datasets.demo import write_shapes
from detfit.doctor.comparing import deviations
from detfit.loading.batches import TrainingBatches
from detfit.loading.samples import SampleReader
from detfit.loading.step_plan import Sharding, StepPlan, Timeline
from detfit.structures.geometry import Resize
from harness import TINY, checkpoint, differences, fault, rows, run
from tests.helpers import initial_weights, load, own_backbone, tiny_config, tiny_model, truncate


def five_steps(tiny, folder, ranks, *settings):
    witness = fault("Witness", folder=str(folder / "seen"))
    outcome = run(*tiny, *settings, *witness, "stop_at_step=5", f"trainer.devices={ranks}", f"run_dir={folder}")
    return outcome.output, [rows(folder / "seen", f"rank-{rank}.jsonl") for rank in range(ranks)]


def in_order(by_rank):
    return sorted((sample for seen in by_rank for sample in seen), key=lambda sample: (sample["step"], sample["seed"]))


def assert_same_run(folder, reference):
    assert sum("train/lr" in row for row in rows(folder)) == 5
    found = deviations(folder, reference, initial_weights())
    assert found["steps"] == found["lr"] == 0
    assert all(value < 1e-3 for value in found.values()), found


@pytest.mark.parametrize(
    ("recipe", "samples", "placements"),
    [
        pytest.param(["batch_size=5"], 24, [(2, 0), (3, 2), (1, 1)], id="a batch that does not divide"),
        pytest.param(
            ["batch_size=4", "optim=muon", "augment=crops", "augment.crop=0.7"], 18, [(2, 0)], id="Muon on crops"
        ),
        pytest.param(
            ["batch_size=2", "optim=sgd", "augment=copy_paste"], 10, [(2, 1), (3, 0)], id="more ranks than images"
        ),
    ],
)
def test_five_steps_agree_on_any_ranks_and_workers(tiny, tmp_path, recipe, samples, placements):
    _, expected = five_steps(tiny, tmp_path / "alone", 1, *recipe)
    assert len(in_order(expected)) == samples
    for ranks, workers in placements:
        folder = tmp_path / f"{ranks}-{workers}"
        output, seen = five_steps(tiny, folder, ranks, *recipe, f"data.workers={workers}")
        assert in_order(seen) == in_order(expected)
        assert_same_run(folder, tmp_path / "alone")
        assert ("1 of 3 ranks are idle" in output) == (ranks == 3 and "batch_size=2" in recipe)


def test_a_large_micro_batch_still_uses_every_rank(tiny, tmp_path):
    output, seen = five_steps(tiny, tmp_path, 4, "batch_size=8", "micro_batch_size=8")
    assert [sum(sample["step"] == 0 for sample in own) for own in seen] == [2, 2, 2, 2]
    assert "[2, 2, 2, 2]" in output


def test_micro_batch_size_is_only_a_memory_setting(shapes):
    split, model = load(shapes).splits["train"], tiny_model("model.rois_per_image=64").train()
    plan = StepPlan(split, seed=0, batch_size=14, timeline=Timeline(1, 1))
    batches = TrainingBatches(
        SampleReader(split, True, masks=True), plan, None, 0, Resize("longest", 96), tiny_config().augment, 0
    )

    def gradient(micro_batch_size):
        model.zero_grad()
        for batch in replace(batches, sharding=Sharding(1, micro_batch_size, False))[0].batches:
            (sum(term.mean() for term in model.losses(batch).values()) * len(batch)).backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    alone = gradient(1)
    for size in (2, 3, 14):
        assert (gradient(size) - alone).norm() < 1e-3 * alone.norm()


def test_exact_gives_the_same_bits_on_any_ranks_and_threads(tiny, tmp_path):
    recipe = (*tiny, "exact=true", "batch_size=5", "micro_batch_size=1")
    run(*recipe, "run_dir=1", threads=2)
    run(*recipe, "run_dir=3", "trainer.devices=3", env={"OMP_NUM_THREADS": "1"})
    assert differences(tmp_path / "1", tmp_path / "3") == []


def test_exact_refuses_to_step_once_its_settings_were_changed(exact, tmp_path):
    assert "changed torch.set_num_threads" in run(*exact, *fault("ResetThreads"), "run_dir=run", expect=2).output
    assert rows(tmp_path / "run") == []


def test_exact_refuses_a_model_without_deterministic_kernels(tiny, tmp_path):
    outcome = run(*tiny, "exact=true", *own_backbone(nondeterministic=True), "run_dir=run", expect=2)
    assert "exact=true needs deterministic kernels" in outcome.output
    assert rows(tmp_path / "run") == []


def test_loss_groups_make_dropout_independent_of_the_rank_count(tiny, tmp_path):
    recipe = (*tiny, *own_backbone(dropout=0.3), "stop_at_step=3")
    assert "Set loss_group_size" in run(*recipe).output
    for ranks in (1, 3):
        assert (
            "loss_group_size to"
            not in run(*recipe, "loss_group_size=2", f"trainer.devices={ranks}", f"run_dir={ranks}").output
        )
    losses = [[row["train/loss"] for row in rows(tmp_path / name)] for name in "13"]
    assert len(losses[0]) == 3 and losses[0] == pytest.approx(losses[1], rel=1e-4)


@pytest.mark.slow
def test_sources_of_5_and_200_images_train_alike_on_1_and_4_ranks(tmp_path):
    write_shapes(tmp_path / "small", train=5, val=1, seed=1)
    write_shapes(tmp_path / "large", train=200, val=6, seed=2)
    sources = "data.sources=[{root:small,weight:4},{root:large}]"
    recipe = ("train", *TINY, sources, "epochs=1", "batch_size=32", "exact=true", "micro_batch_size=8", "image_size=32")
    for ranks in (1, 4):
        run(*recipe, f"trainer.devices={ranks}", f"run_dir={ranks}")
    assert differences(tmp_path / "1", tmp_path / "4") == []
    last = rows(tmp_path / "4")[-1]
    assert last["step"] == 7  # 5 x 4 + 200 images
    assert {"val/segm_ap", "val/small/segm_ap", "val/large/segm_ap"} <= last.keys()


def test_unreadable_images_are_skipped_with_the_ranks_in_step(tiny, shapes, tmp_path):
    shutil.copytree(shapes, tmp_path / "data")
    truncate(tmp_path / "data/train/train_0003.png")
    truncate(tmp_path / "data/val/val_0001.png")
    (tmp_path / "data/train/train_0005.png").unlink()
    recipe = (*tiny, "data.root=data", "exact=true", "micro_batch_size=1")
    for ranks in (1, 3):
        output = run(*recipe, f"trainer.devices={ranks}", f"run_dir={ranks}").output
        assert output.count("Skipping train/train_0003.png") == 1
        assert "train_0005.png (not found)" in output
        assert "val_0001.png" in output
    assert differences(tmp_path / "1", tmp_path / "3") == []
    assert (
        "data.max_unreadable=1"
        in run(*recipe, "trainer.devices=2", "data.max_unreadable=1", "run_dir=over", expect=2).output
    )
    assert checkpoint(tmp_path / "over")["global_step"] > 0
