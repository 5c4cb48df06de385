"""3×3 convolution by Winograd's minimal filtering (Lavin and Gray, 2016), as matrix products on channels-last maps.

An output tile of m × m cells comes from n × n input cells, n = m + 2, as Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A. That takes n²
multiplications for each pair of channels instead of 9·m²: a quarter at m = 4. Each two-sided product is one product
with a Kronecker square. T counts tiles, C input channels and O output channels.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Transforms(NamedTuple):
    data: Tensor  # Bᵀ ⊗ Bᵀ
    kernel: Tensor  # G ⊗ G
    output: Tensor  # Aᵀ ⊗ Aᵀ


def transforms(points: list[float]) -> Transforms:
    """The Toom-Cook matrices for these interpolation points and infinity."""

    def evaluation(terms: int) -> Tensor:
        finite = torch.tensor(points, dtype=torch.float64)[:, None] ** torch.arange(terms)
        return torch.cat([finite, torch.eye(terms)[-1:]])

    n = len(points) + 1
    matrices = (evaluation(n).inverse().T.contiguous(), evaluation(3), evaluation(n - 2).T.contiguous())
    return Transforms(*(torch.kron(matrix, matrix).float() for matrix in matrices))


# By m. The point 1 comes first: every output of a tile takes that product once, so a bias can be added to it.
TRANSFORMS = {2: transforms([1, 0, -1]), 4: transforms([1, 0, -1, 0.5, -2])}


class WinogradConvolution(torch.autograd.Function):
    """Stride 1 and padding 1, in fp32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, m: int) -> Tensor:
        matrices, n = TRANSFORMS[m], m + 2
        images, channels, height, width = x.shape
        padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1 + -width % m, 1, 1 + -height % m))
        tiles = padded.unfold(1, n, m).unfold(2, n, m).permute(4, 5, 0, 1, 2, 3)  # n, n, B, rows, columns, C
        data = (matrices.data @ tiles.reshape(n * n, -1)).view(n * n, -1, channels)  # n², T, C
        kernels = (matrices.kernel @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(n * n, -1, channels)  # n², O, C
        products = data @ kernels.mT
        if bias is not None:
            products[0] += bias
        y = (matrices.output @ products.flatten(1)).view(m, m, *tiles.shape[2:5], -1)
        y = y.permute(2, 3, 0, 4, 1, 5).reshape(images, m * tiles.shape[3], m * tiles.shape[4], -1)
        ctx.save_for_backward(data, kernels)
        ctx.m = m
        # Not a view, so that an in-place ReLU may follow.
        return y[:, :height, :width].contiguous().permute(0, 3, 1, 2).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor | None, None]:
        (data, kernels), m = ctx.saved_tensors, ctx.m
        matrices, n = TRANSFORMS[m], m + 2
        images, outputs, height, width = gradient.shape
        rows, columns = -(-height // m), -(-width // m)
        padded = gradient.permute(0, 2, 3, 1)
        if height % m or width % m:
            padded = F.pad(padded, (0, 0, 0, -width % m, 0, -height % m))
        tiles = padded.reshape(images, rows, m, columns, m, outputs).permute(2, 4, 0, 1, 3, 5)
        products = (matrices.output.T @ tiles.reshape(m * m, -1)).view(n * n, -1, outputs)  # n², T, O
        weight = (matrices.kernel.T @ (products.mT @ data).flatten(1)).view(3, 3, outputs, -1)
        weight = weight.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)
        bias = products[0].sum(0) if ctx.needs_input_grad[2] else None
        if not ctx.needs_input_grad[0]:
            return None, weight, bias, None
        tiles = (matrices.data.T @ (products @ kernels).flatten(1)).view(n, n, images, rows, columns, -1)
        x = add_overlaps(tiles.permute(2, 3, 0, 4, 1, 5), m)[:, 1 : height + 1, 1 : width + 1]
        return x.permute(0, 3, 1, 2), weight, bias, None


def add_overlaps(tiles: Tensor, m: int) -> Tensor:
    """Sum (B, rows, n, columns, n, C) tiles, each of which reaches two cells into the next, to a (B, H, W, C) map."""
    images, rows, _, columns, _, channels = tiles.shape
    cells = tiles.new_zeros(images, rows + 1, m, columns + 1, m, channels)
    cells[:, :-1, :, :-1] = tiles[:, :, :m, :, :m]
    cells[:, 1:, :2, :-1].add_(tiles[:, :, m:, :, :m])
    cells[:, :-1, :, 1:, :2].add_(tiles[:, :, :m, :, m:])
    cells[:, 1:, :2, 1:, :2].add_(tiles[:, :, m:, :, m:])
    return cells.flatten(3, 4).flatten(1, 2)
