"""A 3×3 convolution whose backward pass is two matrix products, on channels-last maps.

The CPU's direct kernel reorders the weights and their gradient in each backward pass. On a small map with many
channels, that takes nearly as long as the arithmetic.
"""

from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class UnfoldedConvolution(torch.autograd.Function):
    """Padding 1."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride = stride
        return F.conv2d(x, weight, bias, stride, padding=1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor | None, None]:
        (x, weight), stride = ctx.saved_tensors, ctx.stride
        outputs, height, width = gradient.shape[1:]
        cells = gradient.permute(0, 2, 3, 1).reshape(-1, outputs)
        padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
        patches = padded.unfold(1, 3, stride).unfold(2, 3, stride).permute(0, 1, 2, 4, 5, 3)  # B, H, W, 3, 3, C
        # Detached, so that autograd can add the next pass's gradient in place.
        of_weight = (cells.T @ patches.reshape(len(cells), -1)).view(outputs, 3, 3, -1).permute(0, 3, 1, 2).detach()
        of_bias = cells.sum(0) if ctx.needs_input_grad[2] else None
        if not ctx.needs_input_grad[0]:
            return None, of_weight, of_bias, None
        of_patches = (cells @ weight.permute(0, 2, 3, 1).flatten(1)).view(patches.shape)
        padded.zero_()
        for row, column in product(range(3), repeat=2):
            padded[:, row::stride, column::stride][:, :height, :width].add_(of_patches[:, :, :, row, column])
        return padded[:, 1:-1, 1:-1].permute(0, 3, 1, 2), of_weight, of_bias, None
