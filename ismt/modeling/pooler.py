"""ROIAlign over a feature pyramid.

torchvision's CPU kernel is slow, above all backward. There, each output bin is computed instead as a weighted sum of
table rows, in one `embedding_bag`. Bilinear weights are separable, so they are worked out for each axis alone.
"""

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling.poolers import ROIPooler, assign_boxes_to_levels
from detectron2.structures import Boxes
from torch import Tensor

from ismt.modeling.pyramid import Pyramid


class PyramidPooler(ROIPooler):
    def __init__(self, cfg: CfgNode, shapes: dict[str, ShapeSpec]) -> None:
        self.in_features = cfg.MODEL.ROI_HEADS.IN_FEATURES
        self.sampling_ratio = cfg.MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO
        scales = [1 / shapes[name].stride for name in self.in_features]
        super().__init__(cfg.MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION, scales, self.sampling_ratio, "ROIAlignV2")

    def pool(self, pyramid: Pyramid, boxes: list[Tensor]) -> Tensor:
        """(R, C, side, side) features for each image's (n, 4) boxes, in order. They are rounded as the maps are."""
        pooled = (self.pool_by_table if pyramid.device.type == "cpu" else self.pool_by_kernel)(pyramid, boxes)
        return pooled.to(pyramid.maps[self.in_features[0]].dtype)

    def pool_by_kernel(self, pyramid: Pyramid, boxes: list[Tensor]) -> Tensor:
        # In fp32, because the stock layer rounds the boxes to the features' type: by up to 4 pixels in bf16.
        return self([pyramid.maps[name].float() for name in self.in_features], [Boxes(part) for part in boxes])

    def pool_by_table(self, pyramid: Pyramid, boxes: list[Tensor]) -> Tensor:
        side = self.output_size[0]
        image = torch.cat([torch.full((len(part),), i) for i, part in enumerate(boxes)])
        rois = torch.cat(boxes)
        level = assign_boxes_to_levels(
            [Boxes(rois)], self.min_level, self.max_level, self.canonical_box_size, self.canonical_level
        )
        start, height, width = pyramid.locate(self.in_features, level, image)
        x0, y0, x1, y1 = (rois / 2.0 ** (level[:, None] + self.min_level) - 0.5).unbind(1)
        rows, weights, offsets = bags(
            axis_weights(y0, y1, height, side, self.sampling_ratio),
            axis_weights(x0, x1, width, side, self.sampling_ratio),
            start,
            width,
        )
        pooled = F.embedding_bag(rows, pyramid.table.float(), offsets, mode="sum", per_sample_weights=weights)
        return pooled.view(len(rois), side, side, -1).permute(0, 3, 1, 2)


def axis_weights(low: Tensor, high: Tensor, cells: Tensor, bins: int, sampling_ratio: int) -> tuple[Tensor, Tensor]:
    """Along one axis: each bin's first cell (R, bins), and its weights for that cell and the next (R, bins, T)."""
    length = ((high - low) / bins)[:, None, None]
    samples = torch.full_like(length, sampling_ratio) if sampling_ratio else length.ceil().clamp(min=1)
    index = torch.arange(int(samples.max()))
    points = low[:, None, None] + length * (torch.arange(bins)[:, None] + (index + 0.5) / samples)
    last = cells[:, None, None] - 1
    share = ((index < samples) & (points >= -1) & (points <= last + 1)) / samples
    if not sampling_ratio:  # as in the stock kernel, an empty box then has no samples
        share *= length > 0
    points = points.clamp(min=0).minimum(last)
    first = points[..., :1].floor()
    points = (points - first).where(index < samples, 0)
    cell = points.long()
    weights = torch.zeros(len(low), bins, int(cell.max()) + 2)
    weights.scatter_add_(2, cell, share * (1 - points.frac())).scatter_add_(2, cell + 1, share * points.frac())
    return first[..., 0].long(), weights


def bags(
    y: tuple[Tensor, Tensor], x: tuple[Tensor, Tensor], start: Tensor, width: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Join two axes' non-zero weights into table rows, their weights, and where each bin's rows begin."""
    (y_cells, y_weights, y_counts), (x_cells, x_weights, x_counts) = compact(*y), compact(*x)
    bins = y_counts.shape[1]
    # A strip is the cells of one bin that lie in one row of the map.
    strips = y_counts[:, :, None].expand(-1, -1, bins)
    strip_bin, strip_y = ranges(starts(y_counts)[:, :, None].expand_as(strips), strips)
    roi = strip_bin // bins**2
    column = roi * bins + strip_bin % bins
    strip, tap_x = ranges(take(starts(x_counts), column), take(x_counts, column))
    strip_rows = (take(start, roi) + take(y_cells, strip_y) * take(width, roi)).int()
    rows = take(strip_rows, strip) + take(x_cells, tap_x)
    weights = take(take(y_weights, strip_y), strip) * take(x_weights, tap_x)
    return rows, weights, starts(strips * x_counts[:, None, :]).flatten()


def compact(first: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The cells and values of all non-zero weights, and how many each bin has."""
    used = weights != 0
    return (first[..., None] + torch.arange(weights.shape[2]))[used].int(), weights[used], used.sum(2).int()


def starts(counts: Tensor) -> Tensor:
    return counts.flatten().cumsum(0, dtype=torch.int32).view(counts.shape) - counts


def ranges(firsts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The ranges [first, first + count) end to end: for each element, which range it is of, and its value."""
    owner = torch.repeat_interleave(counts.flatten())
    return owner, take(firsts - starts(counts), owner) + torch.arange(len(owner), dtype=torch.int32)


def take(values: Tensor, index: Tensor) -> Tensor:
    return values.flatten().index_select(0, index)
