"""What tests share: folders, data, commands and finished runs."""

import logging
import os
from pathlib import Path

import pytest
import torch
from filelock import FileLock

import preload  # noqa: F401 (this process gains from it too)
from detfit.datasets.demo import write_shapes
from detfit.messages import logger
from harness import TINY, Command, run


def pytest_configure(config):
    torch.set_num_threads(1)
    Command.always_spawn = config.getoption("spawn")
    if config.getoption("fast"):
        Command.__init__ = lambda *_, **__: pytest.skip("starts a process")


def pytest_runtest_setup(item):
    gpus = max((marker.kwargs.get("gpus", 1) for marker in item.iter_markers("cuda")), default=0)
    if gpus and gpus > torch.cuda.device_count():
        pytest.skip("needs a GPU" if gpus == 1 else f"needs {gpus} GPUs")
    if item.get_closest_marker("slow") and item.config.getoption("fast"):
        pytest.skip("slow")
    if item.get_closest_marker("variant") and not item.config.getoption("all"):
        pytest.skip("a variant")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["DETFIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("DETFIT_TEST_DATA")
    if not folder:
        pytest.skip("DETFIT_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def made_once(tmp_path_factory, worker_id):
    """Gives a folder that `make` has filled, once for all the test processes. Tests must not change it."""
    shared = tmp_path_factory.getbasetemp() if worker_id == "master" else tmp_path_factory.getbasetemp().parent

    def folder(name, make):
        with FileLock(shared / f"{name}.lock"):
            if not (shared / f"{name}.done").exists():
                make(shared / name)
                (shared / f"{name}.done").touch()
        return shared / name

    return folder


@pytest.fixture(scope="session")
def shapes(made_once):
    """14 training images, so that batches of 4 and 5 do not divide them, and 9 to validate on."""
    return made_once("shapes", lambda root: write_shapes(root, train=14, val=9))


@pytest.fixture(scope="session")
def tiny(shapes):
    """The start of a command that trains a tiny Mask R-CNN for two epochs of four steps."""
    return ("train", *TINY, f"data.root={shapes}", "epochs=2")


@pytest.fixture(scope="session")
def trained(tiny, made_once):
    """The folder of a finished run whose model finds something."""
    recipe = (
        "epochs=25",
        "optim.lr=4e-3",
        "optim.backbone_lr_scale=1",
        "val.every_epochs=25",
        "model.score_threshold=0.02",
    )
    return made_once("trained", lambda run_dir: run(*tiny, *recipe, f"run_dir={run_dir}"))


@pytest.fixture(scope="session")
def exact(tiny):
    """`tiny` with the same bits on any ranks, in two passes a step. An epoch's last step has one."""
    return (*tiny, "exact=true", "micro_batch_size=2")


@pytest.fixture(scope="session")
def unbroken(exact, made_once):
    """The folder of `exact`, run on one rank without a stop."""
    return made_once("unbroken", lambda run_dir: run(*exact, f"run_dir={run_dir}"))


@pytest.fixture
def messages():
    """What detfit tells the user in this process."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    yield lines
    logger.removeHandler(handler)
