"""A driver that is too old, and a /dev/shm that is too small."""

import os
import resource
from contextlib import nullcontext
from dataclasses import dataclass
from unittest.mock import Mock

import pytest
import torch

import detfit
from detfit import cli
from detfit.distributed import machine, workers
from detfit.distributed.topology import Topology
from detfit.errors import DetfitError, UserError
from detfit.structures.geometry import Resize
from detfit.training.setup.checks import check_shared_memory
from harness import run
from tests.helpers import load

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver by ..."


def with_old_driver(arguments):
    """The command line on a machine where NVML counts a GPU, and CUDA does not start."""

    def start_cuda():
        raise RuntimeError(TOO_OLD)

    del os.environ["CUDA_VISIBLE_DEVICES"]
    torch.cuda.device_count = lambda: int(os.environ.get("CUDA_VISIBLE_DEVICES") != "")
    torch.cuda.is_available = lambda: torch.cuda.device_count() > 0
    torch.cuda._lazy_init, torch.version.cuda = start_cuda, "13.0"
    detfit.distributed.launch._threads_before_forking = 1  # so that the ranks inherit all this
    cli.main(arguments)


def with_small_shared_memory(arguments):
    workers.shared_memory_bytes = lambda: 100_000
    cli.main(arguments)


def test_an_old_driver_is_named_with_remedies_that_work(tiny, trained):
    main = f"{__name__}:with_old_driver"
    for command in (tiny, ("eval", f"checkpoint={trained}")):
        output = run(*command, main=main, expect=2).output
        assert "too old (found version 12040). This wheel needs NVIDIA driver 580 or later" in output
        assert "+cu126" in output and "trainer.accelerator=cpu" in output and "Traceback" not in output
    run(*tiny, "trainer.accelerator=cpu", "stop_at_step=1", main=main)


def test_without_a_gpu_no_driver_is_needed(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.setattr("torch.cuda.init", lambda: pytest.fail("CUDA was started"))
    machine.require_working_driver()


CUDA_13 = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"


@pytest.mark.parametrize(
    ("targets", "capability", "says"),
    [
        (CUDA_13, (7, 0), r"no kernels for Some GPU \(compute capability 7.0\).*\n  pip install torch==\S+\+cu126 "),
        (CUDA_13, (7, 5), None),
        (CUDA_13, (8, 9), None),
        (CUDA_13, (13, 0), None),
        ("sm_50 sm_70 sm_90a", (9, 0), None),
        ("sm_50 sm_70 sm_90a", (12, 0), "Install a newer torch"),
    ],
)
def test_a_gpu_without_kernels_is_refused_with_the_wheel_to_install(monkeypatch, targets, capability, says):
    answers = {"device_count": 2, "init": None, "get_arch_list": targets.split(), "get_device_name": "Some GPU"}
    for name, answer in (answers | {"get_device_capability": capability}).items():
        monkeypatch.setattr(torch.cuda, name, Mock(return_value=answer))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(UserError, match=says) if says else nullcontext():
        machine.require_working_driver([1])
    torch.cuda.get_device_capability.assert_called_once_with(1)  # the other one may only drive a screen


def test_too_little_shared_memory_is_said_at_the_start(tiny, trained):
    for command in (tiny, ("eval", f"checkpoint={trained}")):
        output = run(*command, "data.workers=2", main=f"{__name__}:with_small_shared_memory", expect=2).output
        assert "/dev/shm has 0 MB free" in output and "--shm-size" in output


def test_dockers_64_mb_are_weighed_against_the_batches_in_flight(shapes, monkeypatch):
    monkeypatch.setattr(workers, "shared_memory_bytes", lambda: 64 * 2**20)
    split, resize, two = load(shapes).splits["train"], Resize("stretch", 1024), Topology(2, 2, 1, (0, 1))
    with pytest.raises(UserError, match=r"64 MB free, .* about 108 MB .* data.workers=2\."):  # 2 x 9 x 2 x 3 MB
        check_shared_memory(split, resize, None, 2, 4, two)
    check_shared_memory(split, resize, None, 2, 2, two)
    check_shared_memory(split, resize, 0.5, 2, 4, two)
    check_shared_memory(split, resize, None, 200, 0, two)


@dataclass(frozen=True)
class Item:
    tensors: list


class Growing:
    def __getitem__(self, number):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))  # a shared tensor is a file
        return Item([torch.ones(100 * 1000**number)])


def load_growing(_):
    stream = workers.load(Growing(), range(2), 1, Topology(1, 1, 1, ()))
    assert next(stream).tensors[0].sum() == 100
    with pytest.raises(DetfitError, match=r"could not put a batch in /dev/shm.*--shm-size"):
        next(stream)


def test_a_batch_that_does_not_fit_later_is_an_error_and_no_wait():
    run(main=f"{__name__}:load_growing", seconds=20)
