"""A batch's feature maps, also readable as one table with a row for each cell."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor


class Pyramid:
    """The FPN's maps for B images, each (B, C, H, W), and the images' (height, width) before padding."""

    def __init__(self, maps: dict[str, Tensor], image_sizes: Sequence[tuple[int, int]]) -> None:
        self.maps = maps
        self.device = next(iter(maps.values())).device
        self._corners = self.upload([(width, height) * 2 for height, width in image_sizes]).float()

    def upload(self, values: Sequence[Sequence[int]] | Sequence[int]) -> Tensor:
        return torch.tensor(values).to(self.device, non_blocking=True)

    def clip(self, boxes: Tensor, image: Tensor) -> Tensor:
        """Clip each box to its image."""
        return boxes.clamp(min=0).minimum(self._corners[image])

    @cached_property
    def table(self) -> Tensor:
        """(cells, C), ordered by level, image, y and x."""
        return torch.cat([level.permute(0, 2, 3, 1).flatten(0, 2) for level in self.maps.values()])

    def locate(self, names: Sequence[str], level: Tensor, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The first table row, the height and the width of the map `names[level]` of `image`, elementwise."""
        layout, start = {}, 0
        for name, features in self.maps.items():
            images, _, height, width = features.shape
            layout[name] = (start, height, width)
            start += images * height * width
        starts, heights, widths = self.upload([layout[name] for name in names])[level].unbind(-1)
        return starts + image * heights * widths, heights, widths
