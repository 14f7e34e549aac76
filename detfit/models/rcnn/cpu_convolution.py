"""Wide 3x3 convolutions by Winograd's algorithm, for CPUs.

That is F(4x4, 3x3) of Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks". A 6x6 tile of input and the
kernel move to a basis in which convolving them takes 36 products, where the 4x4 outputs would take 144. cuDNN can
choose this by itself on a GPU; oneDNN has no such kernel for x86.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_TILE = 4
_LEAST_CHANNELS = 128  # with fewer, changing the basis costs about as much as it saves
_TILES_AT_ONCE = 128  # the arrays in between then stay in the processor's cache


def _on_both_axes(matrix: list[list[float]]) -> Tensor:
    along_one = torch.tensor(matrix, dtype=torch.float32)
    return torch.kron(along_one, along_one)


_FROM_INPUT = _on_both_axes(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_FROM_KERNEL = _on_both_axes([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24**2
_TO_OUTPUT = _on_both_axes([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])


def use_winograd(network: nn.Module) -> None:
    """In place. Weights, names and hooks stay as they are."""
    for layer in network.modules():
        if type(layer) is nn.Conv2d and min(layer.in_channels, layer.out_channels) >= _LEAST_CHANNELS:
            is_plain = (layer.kernel_size, layer.groups, layer.padding_mode) == ((3, 3), 1, "zeros")
            if is_plain and layer.stride == layer.padding == layer.dilation == (1, 1):
                layer.__class__ = WinogradConv2d


class WinogradConv2d(nn.Conv2d):
    def forward(self, maps: Tensor) -> Tensor:
        """A small batch takes this path too. The two round differently, and the batch follows the rank count."""
        # In half precision the change of basis would lose too many digits.
        in_float32 = maps.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if torch.jit.is_tracing() or not (maps.is_cpu and in_float32 and len(maps)):
            return super().forward(maps)
        result = _Convolution.apply(maps, self.weight)
        return result if self.bias is None else result.add_(self.bias[:, None, None])


class _Convolution(torch.autograd.Function):
    """Keeps only its inputs for the backward pass, as an ordinary convolution does."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor, kernel: Tensor) -> Tensor:
        ctx.save_for_backward(maps, kernel)
        return _convolve(maps, kernel)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        maps, kernel = ctx.saved_tensors
        return (
            _convolve(gradient, kernel.flip(2, 3).transpose(0, 1)) if ctx.needs_input_grad[0] else None,
            _kernel_gradient(maps, gradient) if ctx.needs_input_grad[1] else None,
        )


def _convolve(maps: Tensor, kernel: Tensor) -> Tensor:
    count, _, height, width = maps.shape
    kernels = torch.tensordot(_FROM_KERNEL, kernel.permute(2, 3, 0, 1).flatten(0, 1), dims=1).mT
    # The spare last row takes what tiles write past the edge of a map.
    result = maps.new_empty(count * height * width + 1, len(kernel))
    products, outputs = maps.new_empty(0), maps.new_empty(0)
    for inputs, rows in zip(_rebased_tiles(maps, _FROM_INPUT, margin=1), _tile_rows(maps, margin=0), strict=True):
        torch.bmm(inputs, kernels, out=products)
        torch.mm(_TO_OUTPUT, products.flatten(1), out=outputs)
        result.index_copy_(0, rows % len(result), outputs.view(len(rows), -1))
    # Detached, because autograd forbids an in-place activation on a view that a custom function returns.
    return result[:-1].view(count, height, width, -1).permute(0, 3, 1, 2).detach()


def _kernel_gradient(maps: Tensor, gradient: Tensor) -> Tensor:
    total = maps.new_zeros(len(_FROM_KERNEL), gradient.shape[1], maps.shape[1])
    pieces = _rebased_tiles(gradient, _TO_OUTPUT.T, margin=0), _rebased_tiles(maps, _FROM_INPUT, margin=1)
    for gradients, inputs in zip(*pieces, strict=True):
        total.baddbmm_(gradients.mT, inputs)
    return torch.tensordot(_FROM_KERNEL.T, total, dims=1).unflatten(0, (3, 3)).permute(2, 3, 0, 1)


def _rebased_tiles(maps: Tensor, basis: Tensor, margin: int) -> Iterator[Tensor]:
    """Pieces of (36, tiles, channels). Each overwrites the last: fresh memory would cost as much as the arithmetic."""
    pixels = maps.permute(0, 2, 3, 1).flatten(0, 2).contiguous()
    tiles, rebased = maps.new_empty(0), maps.new_empty(0)
    for rows in _tile_rows(maps, margin):
        torch.index_select(pixels, 0, rows.clamp(min=0), out=tiles).index_fill_(0, torch.nonzero(rows < 0)[:, 0], 0)
        yield torch.mm(basis, tiles.view(basis.shape[1], -1), out=rebased).view(len(basis), -1, maps.shape[1])


def _tile_rows(maps: Tensor, margin: int) -> Tensor:
    """(pieces, pixels in a tile * tiles): each pixel's number among all the maps' pixels, or -1 outside them."""
    count, _, height, width = maps.shape
    rows, side = torch.arange(count * height * width).view(count, height, width), _TILE + 2 * margin
    rows = F.pad(rows, (margin, margin + -width % _TILE, margin, margin + -height % _TILE), value=-1)
    tiles = rows.unfold(1, side, _TILE).unfold(2, side, _TILE).reshape(-1, side * side)
    pieces = math.ceil(len(tiles) / _TILES_AT_ONCE)
    return F.pad(tiles, (0, 0, 0, -len(tiles) % pieces), value=-1).unflatten(0, (pieces, -1)).mT.flatten(1)
