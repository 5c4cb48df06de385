"""DropBlock (Ghiasi et al., 2018), which shows each student another part of a region."""

from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ismt.modeling.lanes import lots


def block_chance(rate: float, cover: Tensor) -> float:
    """The chance of a block at each position that drops `rate` of a map whose cells each lie in `cover` blocks."""
    low, high = 0.0, 1.0
    for _ in range(30):
        chance = (low + high) / 2
        low, high = (chance, high) if 1 - ((1 - chance) ** cover).mean() < rate else (low, chance)
    return low


class DropBlock(nn.Module):
    """Zeroes square blocks of each region's `side` × `side` features, in each channel apart.

    Blocks hit the centre more often than the edges, so each cell has its own scale, which keeps its mean. With one
    scale for all, teachers would see brighter centres than students do, and pseudo boxes would shrink at each visit.
    """

    scale: Tensor

    def __init__(self, rate: float, size: int, side: int) -> None:
        super().__init__()
        self.rate, self.size, self.positions = rate, size, side - size + 1
        cover = F.conv_transpose2d(torch.ones(1, 1, self.positions, self.positions), torch.ones(1, 1, size, size))
        self.chance = block_chance(rate, cover)
        self.register_buffer("scale", (1 - self.chance) ** -cover.view(side, side, 1), persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        if not self.training or self.rate == 0:
            return features
        regions, channels = features.shape[:2]
        spared = lots(regions, self.positions, self.positions, channels, device=features.device) >= self.chance
        kept = F.pad(spared, [0, 0] + [self.size - 1] * 4, value=True)
        for axis in (1, 2):  # a cell is kept if every block that covers it was spared
            kept = reduce(torch.logical_and, kept.unfold(axis, self.size, 1).unbind(-1))
        mask = kept.view(torch.uint8).to(features.dtype)  # a CPU converts booleans slowly
        return features * mask.mul_(self.scale.to(features.dtype)).permute(0, 3, 1, 2)
