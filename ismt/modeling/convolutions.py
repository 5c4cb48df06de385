"""Convolutions that give the stock results with less work."""

import torch.nn.functional as F
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from torch import Tensor, nn


class FoldedConv2d(Conv2d):
    """A convolution that applies its FrozenBN to its weights, and so saves passes over its output."""

    def forward(self, x: Tensor) -> Tensor:
        scale = self.norm.weight * (self.norm.running_var + self.norm.eps).rsqrt()
        bias = self.norm.bias - self.norm.running_mean * scale
        return F.conv2d(
            x, self.weight * scale.view(-1, 1, 1, 1), bias, self.stride, self.padding, self.dilation, self.groups
        )


def speed_up_convolutions(model: nn.Module) -> None:
    """Change convolutions' classes in place, so that parameter names stay the stock ones."""
    for module in model.modules():
        if type(module) is Conv2d and isinstance(module.norm, FrozenBatchNorm2d) and module.activation is None:
            module.__class__ = FoldedConv2d
