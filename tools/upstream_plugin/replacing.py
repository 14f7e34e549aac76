"""The pytest plugin of upstream_tests.py: it swaps the classes, and chooses the tests."""

import inspect
import multiprocessing
import os
import re
from functools import partial

import lightning.pytorch.strategies as strategies
import pytest
import torch.multiprocessing
import torchmetrics.detection

from detfit.lightning import CocoAP, SafeDDP

# Each of these asserts a fault that detfit cures.
CURED = {
    "test_many_detection_thresholds[pycocotools]": "it expects pycocotools' AP of -1 above 100 detections, not 0.6",
    "test_find_unused_parameters_ddp_exception": "it expects the error for an unused parameter",
    "test_find_unused_parameters_ddp_spawn_raises": "it expects the error for an unused parameter",
}

_USES_DDP = re.compile(r"(?<![a-z])ddp|DDPStrategy")
_RUNS = re.compile(r"\.(fit|validate|test|predict)\(|run_model_test|spawn_launch|getattr\(trainer")
_REPLACES = os.environ.get("REPLACE") == "1"


def _replace() -> None:
    for entry in strategies.StrategyRegistry.values():
        if entry["strategy"] is strategies.DDPStrategy:
            entry["strategy"] = SafeDDP
    strategies.DDPStrategy = strategies.ddp.DDPStrategy = SafeDDP
    torchmetrics.detection.MeanAveragePrecision = torchmetrics.detection.mean_ap.MeanAveragePrecision = CocoAP


def _as_if_spawned(environment: dict[str, str], function, *arguments) -> None:
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method("spawn", force=True)
    function(*arguments)


def _start_quickly(original, function, start_method="spawn", **options):
    """A fork server gets its arguments pickled as `spawn` does, and spares each rank the imports."""
    if start_method == "spawn":
        function, start_method = partial(_as_if_spawned, dict(os.environ), function), "forkserver"
    return original(function, start_method=start_method, **options)


def _is_chosen(item: pytest.Function) -> bool:
    if item.path.name == "test_map.py":
        return True
    if any(marker.kwargs.get("condition") is True for marker in item.iter_markers("skipif")):  # such as for a GPU
        return False
    source = inspect.getsource(item.function)
    if "MNIST" in source:  # which it would download
        return False
    return item.path.name.startswith("test_ddp") or bool(_USES_DDP.search(source) and _RUNS.search(source))


def pytest_configure(config: pytest.Config) -> None:
    for marker in ("flaky", "DDP"):  # from plugins and settings that the projects' own environments have
        config.addinivalue_line("markers", marker)
    # Lightning's settings make this an error, and its own all_gather raises it on a newer torch.
    config.addinivalue_line("filterwarnings", "ignore:torch.distributed.nn.functional:FutureWarning")


def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    items[:] = [item for item in items if _is_chosen(item)]
    for item in items:
        if _REPLACES and item.name in CURED:
            item.add_marker(pytest.mark.xfail(reason=CURED[item.name], strict=True))


if _REPLACES:
    _replace()
multiprocessing.set_forkserver_preload([__name__, "lightning.pytorch.demos.boring_classes"])
torch.multiprocessing.start_processes = partial(_start_quickly, torch.multiprocessing.start_processes)
