"""3×3 convolution by Winograd's minimal filtering (Lavin and Gray, 2016), as matrix products on channels-last maps.

An output tile of 4×4 cells comes from 6×6 input cells d and a kernel g as Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A. For each pair of
channels that takes 36 multiplications instead of 144. Each two-sided product is one product with a Kronecker square.
T counts tiles, C input channels and O output channels.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Chosen for small rounding errors. Every output takes the product at 1 once, so a bias can be added to that one.
POINTS = (1, 0, -1, 0.5, -2)


def evaluation(terms: int) -> Tensor:
    """The matrix that evaluates a polynomial of this many terms at the points and at infinity."""
    finite = torch.tensor(POINTS, dtype=torch.float64)[:, None] ** torch.arange(terms)
    return torch.cat([finite, torch.eye(terms)[-1:]])


def both_sides(matrix: Tensor) -> Tensor:
    return torch.kron(matrix.contiguous(), matrix.contiguous()).float()


DATA, KERNEL, OUTPUT = map(both_sides, (evaluation(6).inverse().T, evaluation(3), evaluation(4).T))  # Bᵀ, G, Aᵀ


class WinogradConvolution(torch.autograd.Function):
    """Stride 1 and padding 1, in fp32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        images, channels, height, width = x.shape
        padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1 + -width % 4, 1, 1 + -height % 4))
        tiles = padded.unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3)  # 6, 6, B, rows, columns, C
        data = (DATA @ tiles.reshape(36, -1)).view(36, -1, channels)  # 36, T, C
        kernels = (KERNEL @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(36, -1, channels)  # 36, O, C
        ctx.save_for_backward(data, kernels)
        products = data @ kernels.mT
        if bias is not None:
            products[0] += bias
        y = (OUTPUT @ products.flatten(1)).view(4, 4, *tiles.shape[2:5], -1)
        y = y.permute(2, 3, 0, 4, 1, 5).reshape(images, 4 * tiles.shape[3], 4 * tiles.shape[4], -1)
        # Detached, because autograd allows no in-place ReLU on a view that a Function returns.
        return y[:, :height, :width].contiguous().permute(0, 3, 1, 2).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor | None]:
        data, kernels = ctx.saved_tensors
        images, outputs, height, width = gradient.shape
        rows, columns = -(-height // 4), -(-width // 4)
        padded = gradient.permute(0, 2, 3, 1)
        if height % 4 or width % 4:
            padded = F.pad(padded, (0, 0, 0, -width % 4, 0, -height % 4))
        tiles = padded.reshape(images, rows, 4, columns, 4, outputs).permute(2, 4, 0, 1, 3, 5)
        products = (OUTPUT.T @ tiles.reshape(16, -1)).view(36, -1, outputs)  # 36, T, O
        weight = (KERNEL.T @ (products.mT @ data).flatten(1)).view(3, 3, outputs, -1)
        weight = weight.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)
        bias = products[0].sum(0) if ctx.needs_input_grad[2] else None
        if not ctx.needs_input_grad[0]:
            return None, weight, bias
        tiles = (DATA.T @ (products @ kernels).flatten(1)).view(6, 6, images, rows, columns, -1)
        x = add_overlaps(tiles.permute(2, 3, 0, 4, 1, 5))[:, 1 : height + 1, 1 : width + 1]
        return x.permute(0, 3, 1, 2), weight, bias


def add_overlaps(tiles: Tensor) -> Tensor:
    """Sum (B, rows, 6, columns, 6, C) tiles, each of which reaches two cells into the next, to a (B, H, W, C) map."""
    images, rows, _, columns, _, channels = tiles.shape
    cells = tiles.new_zeros(images, rows + 1, 4, columns + 1, 4, channels)
    cells[:, :-1, :, :-1] = tiles[:, :, :4, :, :4]
    cells[:, 1:, :2, :-1].add_(tiles[:, :, 4:, :, :4])
    cells[:, :-1, :, 1:, :2].add_(tiles[:, :, :4, :, 4:])
    cells[:, 1:, :2, 1:, :2].add_(tiles[:, :, 4:, :, 4:])
    return cells.flatten(3, 4).flatten(1, 2)
