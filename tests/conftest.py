"""The command line's options. The rest is in fixtures.py, because xdist's controller need not wait for torch."""

import gc
import os

import pytest
from xdist import is_xdist_controller

from detfit.garbage import collector_paused

# With detfit's small cache, a tiny model spends a sixth of its time compiling kernels again.
os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] = os.environ["LRU_CACHE_CAPACITY"] = "1024"
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or its import asks the network for a newer version


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="skip the tests that are slow or start a process")
    parser.addoption("--all", action="store_true", help="also run the tests marked variant")
    parser.addoption("--spawn", action="store_true", help="start all ranks afresh, as on a GPU; this is much slower")


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    with collector_paused():
        if not is_xdist_controller(session):
            session.config.pluginmanager.import_plugin("tests.fixtures")
        result = yield
        gc.freeze()  # or each collection walks through all that torch has imported
    return result
