"""DropBlock (Ghiasi et al., 2018), which shows each student another part of a region."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def spread(corners: Tensor, size: int) -> Tensor:
    """For each cell, how many of the size × size blocks with these top-left corners cover it."""
    return F.avg_pool2d(F.pad(corners, [size - 1] * 4), size, stride=1, divisor_override=1)


def block_chance(rate: float, size: int, side: int) -> float:
    """The chance of a block at each position that drops `rate` of a map on average, though blocks overlap."""
    cover = spread(torch.ones(1, 1, side - size + 1, side - size + 1), size)
    low, high = 0.0, 1.0
    for _ in range(30):
        chance = (low + high) / 2
        low, high = (chance, high) if 1 - ((1 - chance) ** cover).mean() < rate else (low, chance)
    return low


class DropBlock(nn.Module):
    """Zeroes square blocks of each region's `side` × `side` features, in all channels alike."""

    def __init__(self, rate: float, size: int, side: int) -> None:
        super().__init__()
        self.rate, self.size, self.positions = rate, size, side - size + 1
        self.chance = block_chance(rate, size, side)

    def forward(self, features: Tensor) -> Tensor:
        if not self.training or self.rate == 0:
            return features
        corners = torch.rand(len(features), 1, self.positions, self.positions, device=features.device) < self.chance
        kept = spread(corners.float(), self.size) == 0
        return features * (kept / (1 - self.rate)).to(features.dtype)
