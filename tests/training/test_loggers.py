"""MLflow's and W&B's real clients, with class names as users have them."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from detfit.datasets.demo import write_shapes
from detfit.training.tracking.loggers import mlflow_names
from harness import rows, run
from tests.helpers import edit_json

CLASSES = ["猫", "犬", "größe (µm)"]


@pytest.fixture
def command(tiny):
    write_shapes(Path("data"), train=7, val=7)

    def rename(content):
        for category, name in zip(content["categories"], CLASSES, strict=True):
            category["name"] = name

    for file in Path("data/annotations").iterdir():
        edit_json(file, rename)
    return (*tiny, "data.root=data", "run_dir=run")


@contextmanager
def mlflow_server(port):
    options = ["--host=127.0.0.1", f"--port={port}", "--workers=1", "--backend-store-uri=sqlite:///server.db"]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    server = subprocess.Popen([sys.executable, "-m", "mlflow", "server", *options], env=environment, process_group=0)
    try:
        while server.poll() is None:
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.2)
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@pytest.mark.slow
def test_mlflows_server_gets_every_row_after_an_outage_and_a_resume(command, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    mlflow = pytest.importorskip("mlflow")
    with socket.socket() as down:  # it holds the port, and takes no call
        down.bind(("127.0.0.1", 0))
        port = down.getsockname()[1]
        uri = f"http://127.0.0.1:{port}"
        settings = "logger=mlflow", f"logger.tracking_uri={uri}", "guards.outage_seconds=0.3", "stop_at_step=3"
        output = run(*command, *settings, expect=1).output
    assert "The logger lacks the last rows" in output and "Traceback" not in output
    with mlflow_server(port):
        run("train", "resume=run", "guards.outage_seconds=60")
        client = mlflow.MlflowClient(uri)
        (only,) = client.search_runs([client.get_experiment_by_name("detfit").experiment_id])
        assert (only.info.status, only.data.params["epochs"]) == ("FINISHED", "2")
        names = {"train/loss": "train/loss", "val/bbox_ap/猫": "val/bbox_ap/猫"}
        for own, theirs in (names | {"val/bbox_ap/größe (µm)": "val/bbox_ap/größe _µm_"}).items():
            logged = sorted((m.step, m.value) for m in client.get_metric_history(only.info.run_id, theirs))
            assert logged == [(row["step"], row[own]) for row in rows(Path("run")) if own in row] != []


def test_names_that_mlflow_would_merge_stay_apart():
    names = mlflow_names(["ap/C++", "ap/C##", "ap/C__", "ap/../", "x" * 300, "x" * 301])
    assert len(set(names.values())) == 6 and max(map(len, names.values())) == 250
    assert (names["ap/C__"], names["ap/../"]) == ("ap/C__", "ap/___")


def test_wandb_gets_each_class_under_its_own_name(command, tmp_path):
    pytest.importorskip("wandb")
    folders = {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CONFIG", "CACHE", "DATA")}
    run(*command, "epochs=1", "logger=wandb", "logger.offline=true", env=folders | {"WANDB_ERROR_REPORTING": "false"})
    (log,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    assert all(f"val/bbox_ap/{name}".encode() in log.read_bytes() for name in CLASSES)
