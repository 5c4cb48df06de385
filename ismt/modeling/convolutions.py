"""Convolutions that give the stock results with less work. Each choice depends on shapes alone, so runs repeat."""

import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from torch import Tensor, nn

from ismt.modeling.unfolded import UnfoldedConvolution
from ismt.modeling.winograd import WinogradConvolution


class QuickConv2d(Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self.norm, FrozenBatchNorm2d) and self.bias is None:
            y = self._convolve_and_normalize(x)
        else:
            y = self._convolve(x, self.weight, self.bias)
            y = y if self.norm is None else self.norm(y)
        return y if self.activation is None else self.activation(y)

    def _convolve_and_normalize(self, x: Tensor) -> Tensor:
        """FrozenBN is a scale and a shift. Scale the weights or the output, whichever is smaller."""
        scale = self.norm.weight * (self.norm.running_var + self.norm.eps).rsqrt()
        shift = self.norm.bias - self.norm.running_mean * scale
        if x.numel() // self.in_channels // self.stride[0] ** 2 > self.weight.numel() // self.out_channels:
            return self._convolve(x, self.weight * scale.view(-1, 1, 1, 1), shift)
        y = self._convolve(x, self.weight, None)
        return torch.addcmul(shift.view(-1, 1, 1), y, scale.view(-1, 1, 1)).to(y.dtype)

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        plain = (self.kernel_size, self.padding, self.dilation, self.groups) == ((3, 3), (1, 1), (1, 1), 1)
        if plain and x.device.type == "cpu":
            channels, cells = min(self.in_channels, self.out_channels), x.numel() // self.in_channels
            learning = torch.is_grad_enabled() and self.weight.requires_grad
            if torch.is_autocast_enabled("cpu"):  # Winograd's transforms need more digits than bf16 has
                if learning and cells // self.stride[0] ** 2 < self.out_channels:
                    x, weight = (part.to(torch.get_autocast_dtype("cpu")) for part in (x, weight))
                    return UnfoldedConvolution.apply(x, weight, bias, self.stride[0])
            elif self.stride == (1, 1) and suits_winograd(channels, cells, learning):
                return WinogradConvolution.apply(x, weight, bias)
            elif learning and channels >= 128 and cells < 10_000:
                return UnfoldedConvolution.apply(x, weight, bias, self.stride[0])
        return F.conv2d(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)


def suits_winograd(channels: int, cells: int, learning: bool) -> bool:
    """Whether Winograd's method beats the CPU's direct fp32 kernel.

    Its transforms must be small beside its products: that takes many channels, and many tiles for each weight.
    The direct kernel is slowest backward, so less of both will do in training.
    """
    if learning:
        return channels >= 64 and cells >= max(500, 1.5 * channels)
    return channels >= 96 and cells >= max(1024, 4 * channels)


def speed_up_convolutions(model: nn.Module) -> None:
    """Change convolutions' classes in place, so that parameter names stay the stock ones."""
    for module in model.modules():
        if type(module) is Conv2d:
            module.__class__ = QuickConv2d
