"""Empty tensors have the device, dtype and trailing shape of full ones. `meta` stands in for a GPU."""

import pytest
import torch

from detfit.loading.augment import TransformParams
from detfit.loading.samples import SampleReader
from detfit.models.rcnn import geometry, heads, pooling
from detfit.models.rcnn.proposals import Proposals
from detfit.models.synthetic import synthetic_batch
from detfit.structures.batches import Batch
from detfit.structures.geometry import Resize
from harness import run
from tests.helpers import load, own_backbone, tiny_model

DEVICES = ["meta", pytest.param("cuda", marks=pytest.mark.cuda)]


def forms(tensors):
    return [(tensor.device.type, tensor.dtype, tensor.shape[1:]) for tensor in tensors if tensor is not None]


@pytest.mark.parametrize("device", DEVICES)
def test_an_image_without_objects_moves_like_one_with(shapes, device):
    reader = SampleReader(load(shapes).splits["train"], apply_exif=True, masks=True)
    samples = [reader.sample(position, TransformParams((64, 64), (64, 64))) for position in (0, 7)]
    full, empty = Batch.collate(samples, (64, 64)).to(device).targets
    assert len(full) > len(empty) == 0
    assert forms(vars(empty).values()) == forms(vars(full).values())
    assert forms(vars(empty).values()) == [
        (device, torch.float32, (4,)),
        (device, torch.int64, ()),
        (device, torch.uint8, (64, 64)),
    ]


@pytest.mark.parametrize("device", DEVICES)
def test_targets_for_an_image_without_objects_are_made_on_its_device(device):
    numbers, results = torch.arange(6, device=device), []
    proposals = Proposals(torch.rand(1, 6, 4, device=device), numbers[None], numbers[None] >= 0)
    for count in (2, 0):
        truth = synthetic_batch([count], Resize("longest", 64), 3, masks=True).to(device).truth
        regions = heads.assign_regions(proposals, truth, numbers[:1], count=6)
        masks = pooling.mask_targets(truth, 0 * numbers, regions.objects[0], regions.boxes[0], 28)
        term = geometry.LossTerm.of(masks.mean(dim=(1, 2))[None], regions.real)
        results.append(
            forms([*geometry.match(truth.boxes, proposals.boxes, 0.3, 0.7, rescue=True), *regions, masks, *term])
        )
    assert results[0] == results[1]
    assert {form[0] for form in results[1]} == {device}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_no_detections_look_like_some(device, monkeypatch):
    """With `meta` as the default device, any tensor that is not made beside its inputs breaks the model."""
    batch = synthetic_batch([2, 0], Resize("longest", 64), 3, masks=True).to(device)
    batched_nms = heads.batched_nms

    def nms_with_host_scalars(*arguments):  # torchvision makes one on the host, and moves it
        with torch.device("cpu"):
            return batched_nms(*arguments)

    monkeypatch.setattr(heads, "batched_nms", nms_with_host_scalars)
    eager, mute = (tiny_model(f"model.score_threshold={threshold}").to(device).eval() for threshold in (0, 1))
    with torch.device("meta"), torch.no_grad():
        some, none = eager.predict(batch)[0], mute.predict(batch)[0]
        losses = eager.losses(batch)
    assert len(some) > len(none) == 0
    assert forms(vars(none).values()) == forms(vars(some).values())
    assert {form[0] for form in forms([*vars(none).values(), *losses.values()])} == {device}


def test_data_parallel_is_refused_with_the_reason(tiny):
    for settings in (own_backbone(parallel=True), ["trainer.strategy=dp"], ["+trainer.strategy=dp"]):
        assert "DataParallel is not supported: it splits" in run(*tiny, *settings, expect=2).output
