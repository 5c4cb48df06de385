"""DropBlock (Ghiasi et al., 2018), which shows each student another part of a region."""

from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ismt.modeling.lanes import lots


def block_chance(rate: float, size: int, side: int) -> float:
    """The chance of a block at each position that drops `rate` of a map on average, though blocks overlap."""
    positions = side - size + 1
    cover = F.conv_transpose2d(torch.ones(1, 1, positions, positions), torch.ones(1, 1, size, size))  # blocks a cell
    low, high = 0.0, 1.0
    for _ in range(30):
        chance = (low + high) / 2
        low, high = (chance, high) if 1 - ((1 - chance) ** cover).mean() < rate else (low, chance)
    return low


class DropBlock(nn.Module):
    """Zeroes square blocks of each region's `side` × `side` features, in each channel apart."""

    def __init__(self, rate: float, size: int, side: int) -> None:
        super().__init__()
        self.rate, self.size, self.positions = rate, size, side - size + 1
        self.chance = block_chance(rate, size, side)

    def forward(self, features: Tensor) -> Tensor:
        if not self.training or self.rate == 0:
            return features
        regions, channels = features.shape[:2]
        spared = lots(regions, self.positions, self.positions, channels, device=features.device) >= self.chance
        kept = F.pad(spared, [0, 0] + [self.size - 1] * 4, value=True)
        for axis in (1, 2):  # a cell is kept if every block that covers it was spared
            kept = reduce(torch.logical_and, kept.unfold(axis, self.size, 1).unbind(-1))
        scale = kept.view(torch.uint8).to(features.dtype).div_(1 - self.rate)  # a CPU converts booleans slowly
        return features * scale.permute(0, 3, 1, 2)
