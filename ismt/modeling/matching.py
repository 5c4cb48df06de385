"""Which anchors and proposals are trained on, and towards what. Nothing here waits for the device.

Targets are (G, 5) rows of x0, y0, x1, y1 and class. Class -1 marks a region to ignore, such as a crowd.
Labels are the class of a positive box, BACKGROUND or IGNORED.
"""

from typing import NamedTuple

import numpy as np
import torch
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from torch import Tensor

BACKGROUND, IGNORED = -1, -2


class Targets(NamedTuple):
    boxes: Tensor  # (G, 4)
    classes: Tensor  # (G,)
    ignored: Tensor  # (I, 4)

    @classmethod
    def upload(cls, rows: np.ndarray, device: torch.device) -> "Targets":
        objects, regions = (
            torch.from_numpy(rows[chosen]).to(device, non_blocking=True) for chosen in (rows[:, 4] >= 0, rows[:, 4] < 0)
        )
        return cls(objects[:, :4], objects[:, 4].long(), regions[:, :4])


def intersections(few: Tensor, many: Tensor) -> Tensor:
    """The areas shared by (G, 4) and (4, N) boxes, as (G, N). Coordinate-first keeps the long axis contiguous."""
    x0, y0, x1, y1 = few[:, :, None].unbind(1)
    widths = x1.minimum(many[2]).sub_(x0.maximum(many[0])).clamp_(min=0)
    return widths.mul_(y1.minimum(many[3]).sub_(y0.maximum(many[1])).clamp_(min=0))


def match(boxes: Tensor, targets: Targets, rule: Matcher) -> tuple[Tensor, Tensor]:
    """The label and the matched target's index of each of (4, N) boxes, by the thresholds of a stock matcher."""
    areas = ((boxes[2] - boxes[0]) * (boxes[3] - boxes[1])).clamp_(min=1e-12)
    labels = torch.full_like(areas, BACKGROUND, dtype=torch.long)
    matched = torch.zeros_like(labels)
    if len(targets.boxes):
        shared = intersections(targets.boxes, boxes)
        iou = shared.div_(((targets.boxes[:, 2:] - targets.boxes[:, :2]).prod(1, keepdim=True) + areas).sub_(shared))
        best, matched = iou.max(0)
        positive = best >= rule.thresholds[-2]
        if rule.allow_low_quality_matches:
            positive |= iou.sub_(iou.amax(1, keepdim=True).clamp_(min=1e-12)).amax(0) == 0
        labels = torch.where(positive, targets.classes[matched], labels.where(best < rule.thresholds[1], IGNORED))
    if len(targets.ignored):
        inside = intersections(targets.ignored, boxes).amax(0) > 0.5 * areas
        labels = labels.masked_fill(inside & (labels == BACKGROUND), IGNORED)
    return labels, matched


def sample(labels: Tensor, count: int, positive_fraction: float) -> tuple[Tensor, Tensor]:
    """Draw `count` positions of each row of labels: positives up to their share, then background.

    Returns the positions and their labels, which are IGNORED where a row has too few to draw from.
    """
    lots = torch.rand(labels.shape, device=labels.device)
    drawn, positives = lots.where(labels >= 0, -1).topk(min(int(count * positive_fraction), labels.shape[1]))
    lots = lots.where(labels == BACKGROUND, -1).scatter_add_(1, positives, 3.0 * (drawn >= 0))
    drawn, positions = lots.topk(min(count, labels.shape[1]))
    return positions, labels.gather(1, positions).where(drawn >= 0, IGNORED)


class Samples(NamedTuple):
    """S boxes of each of B images, and what a network should say of them."""

    positions: Tensor  # (B, S), among the candidates
    boxes: Tensor  # (B, S, 4)
    labels: Tensor  # (B, S)
    deltas: Tensor  # (B, S, 4), zero except for positives


def regression_targets(boxes: Tensor, goals: Tensor, transform: Box2BoxTransform) -> Tensor:
    """Stock `get_deltas` for any leading shape, without its check, which waits for the device."""
    sizes, goal_sizes = boxes[..., 2:] - boxes[..., :2], goals[..., 2:] - goals[..., :2]
    shifts = (goals[..., :2] - boxes[..., :2] + (goal_sizes - sizes) / 2) / sizes
    weights = torch.tensor(transform.weights).to(boxes.device, non_blocking=True)
    return torch.cat([shifts, (goal_sizes / sizes).log()], -1) * weights


@torch.no_grad()
def draw_samples(
    candidates: Tensor,
    targets: list[Targets],
    rule: Matcher,
    transform: Box2BoxTransform,
    count: int,
    positive_fraction: float,
) -> Samples:
    """Match and sample (B, 4, N) candidate boxes. Empty candidates are padding, and are never drawn."""
    labels, matched = zip(*[match(*pair, rule) for pair in zip(candidates, targets, strict=True)], strict=True)
    real = (candidates[:, 2] > candidates[:, 0]) & (candidates[:, 3] > candidates[:, 1])
    positions, drawn = sample(torch.stack(labels).where(real, IGNORED), count, positive_fraction)
    boxes = candidates.gather(2, positions[:, None].expand(-1, 4, -1)).transpose(1, 2).contiguous()
    goals = [t.boxes[matched[i][positions[i]]] if len(t.boxes) else boxes[i] for i, t in enumerate(targets)]
    deltas = regression_targets(boxes, torch.stack(goals), transform)
    return Samples(positions, boxes, drawn, deltas.where(drawn[..., None] >= 0, 0))
