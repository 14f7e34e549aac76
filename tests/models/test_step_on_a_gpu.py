"""What a step asks of a GPU, found out without one."""

import re
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks import counting
from detfit.models.precision import resolve_precision
from detfit.models.profiling import OperationCounter
from detfit.models.rcnn import geometry
from detfit.models.synthetic import synthetic_batch
from detfit.structures.geometry import Resize
from tests.helpers import tiny_config, tiny_model

SMALL = Resize("longest", 64)


def counted_step(model, batch, device="cpu"):
    with OperationCounter() as count:
        terms = model.losses(batch.to(device))
        sum(terms.values()).sum().backward()
    return count, terms


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_more_images_take_no_more_operations_or_host_reads(device):
    model, batches = tiny_model().to(device).train(), [synthetic_batch([3, 0] * n, SMALL, 3, True) for n in (1, 1, 4)]
    _, two, eight = (counted_step(model, batch, device)[0] for batch in batches)  # the first moves the anchors
    assert 500 < eight.operations <= 1.1 * two.operations
    assert 0 < two.host_reads <= 4 and eight.host_reads <= 4


@pytest.mark.parametrize(
    ("work", "reads"),
    [
        (lambda values: values[values.argsort()].sum(), 0),
        (lambda values: int(values.sum()), 1),
        (lambda values: values[values > 0], 1),
        (lambda values: values.nonzero().unique(), 2),
        (lambda values: values.to("meta", non_blocking=True), 0),
        (lambda values: values.to("meta"), 1),
    ],
)
def test_the_counter_sees_each_kind_of_wait(work, reads):
    with OperationCounter() as count:
        work(torch.arange(3))
    assert count.host_reads == reads


class MadeUpValues(TorchDispatchMode):
    """A fake tensor has no values, so this answers the host's questions."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten.nonzero.default:
            return args[0].new_zeros((5, args[0].ndim), dtype=torch.long)
        answers = {torch.ops.aten.equal.default: True, torch.ops.aten._local_scalar_dense.default: 5}
        return answers.get(operation) or operation(*args, **(kwargs or {}))


@pytest.mark.slow
@pytest.mark.parametrize("counts", [[2, 0], [0, 0]])
@pytest.mark.parametrize("mixed", [False, True])
def test_a_step_on_a_fake_gpu_keeps_every_tensor_there_and_never_waits_for_a_copy(counts, mixed):
    model, batch = tiny_model().train(), synthetic_batch(counts, SMALL, 3, masks=True)
    with FakeTensorMode(allow_non_fake_inputs=True), MadeUpValues(), torch.autocast("cuda", enabled=False):
        torch.set_autocast_enabled("cuda", mixed)  # the context manager looks for a GPU first
        model.to("cuda").losses(batch.to("cuda"))  # moves the anchors
        with OperationCounter() as count:
            terms = model.losses(batch.to("cuda"))
        pyramid = model.fpn(model.backbone(terms["box"].new_zeros(1, 3, 64, 64)))
    assert {level.dtype.itemsize for level in pyramid} == {2 if mixed else 4}
    assert count.host_reads == 3
    assert {(term.device.type, term.dtype) for term in terms.values()} == {("cuda", torch.float32)}


@pytest.mark.slow
@pytest.mark.parametrize("gpu_path", [False, True])
def test_the_backward_pass_stays_on_its_device(gpu_path, monkeypatch):
    """Autograd asks the driver about a fake GPU, so here the other device is `meta`."""
    monkeypatch.setattr("detfit.models.rcnn.pooling.takes_gpu_path", lambda _: gpu_path)
    model, batch = tiny_model().train(), synthetic_batch([2, 0], SMALL, 3, masks=True)
    with FakeTensorMode(allow_non_fake_inputs=True), MadeUpValues():
        counted_step(model.to("meta"), batch, "meta")
    assert {parameter.grad.device.type for parameter in model.parameters()} == {"meta"}


@pytest.mark.variant
def test_a_medium_step_asks_no_more_of_a_gpu_than_stocks_or_exacts(tmp_path):
    lines = counting.medium_step(SimpleNamespace(accelerator="cpu", scratch=tmp_path))
    counts = torch.tensor([list(map(float, re.findall(r"[\d.]+", line.partition(": ")[2]))) for line in lines])
    stock, exact, ours = counts.view(2, 3, 4).unbind(dim=1)
    assert (ours <= torch.minimum(stock, exact)).all()


@pytest.mark.parametrize(("capability", "expected"), [(6, "32-true"), (7, "16-mixed"), (8, "bf16-mixed")])
def test_auto_is_the_fastest_precision_that_a_gpu_has(capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (capability, 0))
    assert resolve_precision(tiny_config("trainer.precision=auto"), on_gpu=True) == expected
    assert resolve_precision(tiny_config("trainer.precision=auto", "exact=true"), on_gpu=True) == "32-true"


class LargestTensor(TorchDispatchMode):
    most = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.most = max(self.most, *(tensor.nbytes for tensor in tree_leaves(result)))
        return result


def test_matching_2000_objects_takes_no_more_memory_than_a_few():
    truth, anchors = torch.empty(1, 2000, 4, device="meta"), torch.empty(1, 260_000, 4, device="meta")
    with LargestTensor() as largest:
        geometry.match(truth, anchors, 0.3, 0.7, rescue=True)
    assert 0 < largest.most <= 32 * 2**20  # all pairs at once would take 2 GB
