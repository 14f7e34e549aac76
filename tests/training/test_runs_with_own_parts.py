"""Whole runs with a user's own parts and Lightning's flags."""

from pathlib import Path

import pytest
from lightning.pytorch import callbacks

from detfit.training.callbacks import REFUSED
from harness import TINY, checkpoint, differences, fault, rows, run

EXAMPLE = ("--config-dir", str(Path(__file__).parents[2] / "examples/own_parts"))
PIPELINE = (
    "{_target_:albumentations.Compose,transforms:[{_target_:albumentations.Affine,rotate:[-20,20],p:0.8},"
    "{_target_:albumentations.CoarseDropout},{_target_:albumentations.RandomBrightnessContrast}]}"
)


def validations(folder):
    return {row["step"]: row for row in rows(folder) if "val/bbox_ap" in row}


def test_own_parts_together_give_the_same_bits_on_any_ranks_and_workers_and_across_a_stop(tmp_path):
    pytest.importorskip("albumentations")
    command = (
        "train", *EXAMPLE, *TINY, "epochs=2", "exact=true", "micro_batch_size=1", "+optim._target_=torch.optim.RAdam",
        "data.train.dataset={_target_:my_dataset.Discs,length:14,seed:0}",
        "data.val.dataset={_target_:my_dataset.Discs,length:5,seed:9}",
        f"augment.transforms=[{PIPELINE},{{_target_:my_augmentation.cutout}}]", "augment.mosaic=0.5",
        "val.every_steps=3", "val.monitor=val/loss", "+val.metrics.off={_target_:my_metric.count_error}",
    )  # fmt: skip
    output = run(*command, "data.workers=0", "run_dir=alone").output
    assert "depends on the ranks" not in output and list(validations(tmp_path / "alone")) == [3, 6, 8]
    assert {"val/loss", "val/off", "val/segm_ap"} <= validations(tmp_path / "alone")[8].keys()
    best = min(row["val/loss"] for row in validations(tmp_path / "alone").values())
    assert checkpoint(tmp_path / "alone")["detfit"]["state"]["best_score"] == best

    run(*command, "trainer.devices=3", "data.workers=2", "stop_at_step=3", "run_dir=moved")
    assert "trust_code" in run("train", "resume=moved", expect=2).output
    run("train", "resume=moved", "trust_code=true", "trainer.devices=3", "data.workers=0")
    assert differences(tmp_path / "moved", tmp_path / "alone") == []


def test_the_example_runs_and_check_draws_it(tmp_path):
    command = (*EXAMPLE, "+experiment=own_parts", "backbone.name=test_resnet", "backbone.pretrained=false")
    command += ("data.train.dataset.length=8", "data.val.dataset.length=4", "epochs=1", "image_size=64")
    run("train", *command, "run_dir=run")
    (row,) = validations(tmp_path / "run").values()
    assert checkpoint(tmp_path / "run")["detfit"]["state"]["best_score"] == row["val/count_error"]
    run("check", *command, "output=plain.json", "augment.transforms=[]")
    run("check", *command, "output=own.json")
    assert (tmp_path / "own_samples.jpg").read_bytes() != (tmp_path / "plain_samples.jpg").read_bytes()


def test_a_dev_run_makes_one_step_and_validates_one_batch(tiny, tmp_path):
    flags = "trainer.fast_dev_run=true", "trainer.detect_anomaly=true", "trainer.profiler=simple"
    output = run(*tiny, *flags, *fault("ShowOutputs"), "trainer.devices=2").output
    (folder,) = tmp_path.glob("runs/*")
    assert [row["step"] for row in rows(folder)] == [1, 1] and output.count("detections with scores") == 4
    assert all("training_step" in (folder / f"fit-profile-{rank}.txt").read_text() for rank in (0, 1))


def test_overfitting_validates_on_what_it_trains_on(tiny, tmp_path):
    witness = fault("Witness", folder=str(tmp_path / "seen"))
    run(*tiny, *witness, "trainer.overfit_batches=1", "run_dir=run")
    opened = rows(tmp_path / "seen", "opened.jsonl")
    assert list(validations(tmp_path / "run")) == [1, 2]
    assert len(set(opened)) == 4 and all(name.startswith("train") for name in opened)


def test_a_time_limit_saves_and_the_resume_ends_as_if_never_stopped(exact, unbroken, tmp_path):
    slow = fault("Trouble", what="pause", where="step")
    run(*exact, *slow, "trainer.max_time=00:00:00:01", "trainer.devices=2", "run_dir=run")
    assert checkpoint(tmp_path / "run")["global_step"] == 1
    run("train", "resume=run", "+callbacks.Trouble=null")
    assert differences(tmp_path / "run", unbroken) == []


WORKING = {
    "Callback": "",
    "Checkpoint": "",
    "DeviceStatsMonitor": ",cpu_stats:true",
    "EarlyStopping": ",monitor:val/bbox_ap,mode:max",
    "LambdaCallback": "",
    "LearningRateMonitor": ",logging_interval:step",
    "ModelCheckpoint": ",dirpath:own,monitor:val/bbox_ap,mode:max",
    "ModelSummary": "",
    "RichModelSummary": "",
    "SpikeDetection": ",warmup:2,atol:1000",
    "Timer": "",
}


def test_each_stock_callback_is_refused_or_works_without_changing_the_result(exact, unbroken, tmp_path):
    stock = {name for name in callbacks.__all__ if not issubclass(getattr(callbacks, name), tuple(REFUSED))}
    assert stock == WORKING.keys()
    added = [f"+callbacks.{n}={{_target_:lightning.pytorch.callbacks.{n}{more}}}" for n, more in WORKING.items()]
    output = run(*exact, *added, "logger=tensorboard", "trainer.devices=2", "run_dir=run").output
    assert "Trainable params" in output and list(tmp_path.glob("own/*.ckpt"))
    (events,) = (file.read_bytes() for file in tmp_path.glob("run/tensorboard/events.*"))
    assert b"lr-AdamW" in events and b"cpu_percent" in events
    assert differences(tmp_path / "run", unbroken) == []
