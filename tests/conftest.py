import os
from pathlib import Path

import pytest
import torch

from detfit.data.demo import write_shapes
from harness import TINY, run

torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.device_count():
        pytest.skip("needs a GPU")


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
def shapes(tmp_path_factory):
    """14 training images, so that batches of 4 and 5 do not divide them, and 9 to validate on."""
    root = tmp_path_factory.mktemp("shapes")
    write_shapes(root, train=14, val=9)
    return root


@pytest.fixture(scope="session")
def tiny(shapes):
    """The start of a command that trains a tiny Mask R-CNN for two epochs of four steps."""
    return ("train", *TINY, f"data.root={shapes}", "epochs=2")


@pytest.fixture(scope="session")
def trained(tiny, tmp_path_factory):
    """The folder of a finished run whose model finds something. Tests must not change it."""
    run_dir = tmp_path_factory.mktemp("trained")
    run(*tiny, "epochs=25", "optim.lr=4e-3", "optim.backbone_lr_scale=1", "val.every_epochs=25", f"run_dir={run_dir}")
    return run_dir


@pytest.fixture
def messages():
    """What detfit tells the user in this process."""
    import logging

    from detfit.messages import logger

    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    yield lines
    logger.removeHandler(handler)
