from copy import deepcopy

import pytest
import torch
from torch import nn

from detfit.models.rcnn.cpu_convolution import WinogradConv2d, use_winograd


def plain_and_tuned(*arguments, **options):
    plain = nn.Conv2d(*arguments, **options)
    tuned = deepcopy(plain)
    use_winograd(tuned)
    return plain, tuned


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("count", "height", "width"), [(1, 24, 32), (11, 14, 14), (3, 17, 45), (1, 1, 2)])
def test_winograd_has_the_values_and_gradients_of_a_plain_convolution(count, height, width, layout):
    maps = torch.randn(count, 128, height, width).contiguous(memory_format=layout).requires_grad_()
    upstream = torch.randn(count, 144, height, width)

    def with_gradients(layer):
        output = layer(maps).mul_(2)  # activations work in place too
        return output, *torch.autograd.grad(output, [maps, *layer.parameters()], upstream)

    expected, found = map(with_gradients, plain_and_tuned(128, 144, 3, padding=1))
    for theirs, ours in zip(expected, found, strict=True):
        assert (ours - theirs).norm() < 2e-5 * theirs.norm()
    assert not torch.equal(expected[0], found[0]), "the plain path was taken"


def test_an_image_does_not_reach_its_neighbours():
    maps = torch.randn(4, 128, 14, 14)
    maps[0] = maps[2] = torch.nan
    output = plain_and_tuned(128, 128, 3, padding=1)[1](maps)
    assert output.isfinite().flatten(1).all(dim=1).tolist() == [False, True, False, True]


@pytest.mark.parametrize(
    "options", [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"padding": 0}, {"padding_mode": "reflect"}]
)
def test_other_convolutions_are_left_alone(options):
    assert not isinstance(plain_and_tuned(128, 128, 3, **{"padding": 1} | options)[1], WinogradConv2d)


@pytest.mark.parametrize(("count", "dtype"), [(0, None), (4, torch.bfloat16)])
def test_an_empty_batch_and_half_precision_take_the_plain_path(count, dtype):
    maps = torch.randn(count, 128, 14, 14).contiguous(memory_format=torch.channels_last)
    plain, tuned = plain_and_tuned(128, 128, 3, padding=1)
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        assert torch.equal(tuned(maps), plain(maps))
