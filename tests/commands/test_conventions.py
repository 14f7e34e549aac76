"""The Python API, sweeps, loggers and the README."""

import csv
import re
import subprocess
import sys
from pathlib import Path

import pytest

from harness import TINY, bare_environment, checkpoint, fault, rows, run
from tests.helpers import write_text

SCRIPT = """
import hydra
import lightning
import torch

import detfit
from detfit.distributed.launch import allow_fork


class Blocks(torch.utils.data.Dataset):
    def __init__(self, brightness):
        self.brightness = brightness

    def __len__(self):
        return 6

    def __getitem__(self, index):
        image = self.brightness * torch.rand(3, 40, 40)
        return image, {{"boxes": [[0, 0, 40, 40]], "labels": [0], "masks": torch.ones(1, 40, 40)}}


class Hello(lightning.Callback):
    def on_train_end(self, trainer, module):
        print("optimised by", type(trainer.optimizers[0]).__name__, flush=True)


def seen(predictions, truth):
    return len(truth)


print("the script starts")
try:
    detfit.train(batch_size=0)
except detfit.UserError as error:
    print(error)
with hydra.initialize(version_base="1.3"):
    ranks = {{"accelerator": "cpu"}}
    data = {{"sources": [{{"root": {data!r}}}, {{"train": Blocks(1), "val": Blocks(0.5)}}]}}
    own = dict(optim=torch.optim.NAdam, callbacks=[Hello()], val={{"metrics": [seen]}})
    own["augment"] = {{"transforms": lambda image, target: (255 - image, target)}}
    result = detfit.train(*{tiny}, data=data, epochs=1, run_dir="my run", trainer=ranks, **own)
    allow_fork()  # one spawned rank shows it, and each takes seconds to start
    metrics = detfit.evaluate(checkpoint=result.best_checkpoint, data=data, val=own["val"], trainer=ranks)
print(result.finished, result.step, metrics["segm_ap"] == result.best_score, metrics["seen"])
"""


@pytest.mark.slow
def test_a_hydra_script_without_a_main_guard_trains_its_own_objects_on_spawned_ranks(shapes, tmp_path):
    script = write_text(tmp_path / "script.py", SCRIPT.format(tiny=TINY, data=str(shapes)))
    env = bare_environment() | {"OMP_NUM_THREADS": "1"}  # a process with OpenMP's threads cannot fork
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, env=env, timeout=250)
    assert done.stdout.count("the script starts") == 1 and "batch_size=0 is not valid" in done.stdout
    assert "optimised by NAdam" in done.stdout and done.stdout.endswith("True 5 True 15.0\n"), done.stderr


def test_a_sweep_gives_each_trial_its_folder_on_several_ranks_and_ends_with_a_table(tiny, tmp_path):
    sweep = (
        *tiny,
        "epochs=1",
        "trainer.limit_train_batches=1",
        "trainer.limit_val_batches=1",
        "seed=range(0,2)",
        "optim.lr=1e-3,2e-3",
        "trainer.devices=2",
        "run_dir=sweep",
        "resume=auto",
    )
    table = run(*sweep, "--multirun").output.splitlines()[-4:]
    stored = [checkpoint(tmp_path / f"sweep/{number}")["detfit"]["config"] for number in range(4)]
    assert [(config["seed"], config["optim"]["lr"]) for config in stored] == [
        (0, 1e-3),
        (0, 2e-3),
        (1, 1e-3),
        (1, 2e-3),
    ]
    assert re.fullmatch(r"seed=1 optim.lr=0.002 +val/segm_ap 0\.\d{4} +\S+/sweep/3", table[-1])
    assert run(*sweep, "-m").output.count("already finished") == 4
    assert "Add --multirun" in run(*tiny, "seed=0,1", expect=2).output
    assert "batch_size=0" in run(*tiny, "-m", "batch_size=4,0", "run_dir=never", expect=2).output
    assert not (tmp_path / "never").exists()


def test_a_users_early_stopping_callback_sees_the_metrics(tiny, tmp_path):
    stopping = (
        "+callbacks.stop={_target_:lightning.pytorch.callbacks.EarlyStopping,"
        "monitor:val/bbox_ap,mode:max,patience:1,min_delta:1}"
    )
    run(*tiny, stopping, "epochs=9", "trainer.devices=2", "run_dir=run")
    assert (
        checkpoint(tmp_path / "run")["global_step"],
        checkpoint(tmp_path / "run")["detfit"]["state"]["stopped_early"],
    ) == (8, True)


def stop_and_resume(tiny, *settings, **options):
    run(*tiny, *settings, "run_dir=run", "stop_at_step=3", **options)
    run("train", "resume=run", "trainer.devices=2", **options)
    return [(row["step"], row["train/loss"]) for row in rows(Path("run")) if "train/loss" in row]


def test_csv_goes_on_after_a_resume(tiny):
    losses = stop_and_resume(tiny, "logger=csv")
    table = csv.DictReader(Path("run/metrics.csv").read_text("utf-8-sig").splitlines())
    assert [(int(row["step"]), float(row["train/loss"])) for row in table if row["train/loss"]] == losses


@pytest.mark.slow
def test_mlflow_goes_on_with_the_same_run(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    mlflow = pytest.importorskip("mlflow")
    losses = stop_and_resume(tiny, "logger=mlflow")
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    (only,) = client.search_runs([client.get_experiment_by_name("detfit").experiment_id])
    assert sorted((m.step, m.value) for m in client.get_metric_history(only.info.run_id, "train/loss")) == losses


def test_a_secret_is_neither_stored_nor_printed_and_a_resume_reads_it_again(tiny, tmp_path):
    callback = (*fault("StopAt", step=1), "+callbacks.StopAt.token=${oc.env:MY_TOKEN}")
    output = run(*tiny, *callback, "run_dir=run", env={"MY_TOKEN": "hunter2"}).output
    output += run("export", "checkpoint=run", "output=run/model.safetensors").output
    output += run(*tiny, *callback, "--cfg", env={"MY_TOKEN": "hunter2"}).output
    files = {path.name: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}
    assert {"config.yaml", "last.ckpt", "model.safetensors"} <= files.keys() and "the token has 7 characters" in output
    assert [name for name, content in (files | {"output": output.encode()}).items() if b"hunter2" in content] == []
    resume = ("train", "resume=run", "trust_code=true", "stop_at_step=2")
    assert "Set the environment variable MY_TOKEN" in run(*resume, expect=2).output
    assert "the token has 3 characters" in run(*resume, env={"MY_TOKEN": "new"}).output


def test_wandb_goes_on_with_the_same_run(tiny, tmp_path):
    pytest.importorskip("wandb")
    folders = {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CONFIG", "CACHE", "DATA")}
    stop_and_resume(tiny, "logger=wandb", "logger.offline=true", env=folders | {"WANDB_ERROR_REPORTING": "false"})
    logs = list(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))
    assert [log.name for log in logs] == [f"run-{(tmp_path / 'run/wandb.id').read_text()}.wandb"] * 2
    assert all(b"train/loss" in log.read_bytes() for log in logs)
