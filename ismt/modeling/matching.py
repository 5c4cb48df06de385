"""Which anchors and proposals are trained on, and towards what. Nothing here waits for the device.

Targets are (G, 5) rows of x0, y0, x1, y1 and class. Class -1 marks a region to ignore, such as a crowd.
Labels are the class of a positive box, BACKGROUND or IGNORED.
"""

from typing import NamedTuple

import numpy as np
import torch
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.structures.boxes import Boxes, matched_pairwise_iou
from torch import Tensor

from ismt.modeling.lanes import lots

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


def ious(few: Tensor, many: Tensor) -> Tensor:
    shared, areas = intersections(few, many), ((many[2] - many[0]) * (many[3] - many[1])).clamp_(min=1e-12)
    return shared.div_(((few[:, 2:] - few[:, :2]).prod(1, keepdim=True) + areas).sub_(shared))


def match(boxes: Tensor, targets: Targets, rule: Matcher) -> tuple[Tensor, Tensor]:
    """The label and the matched target's index of each of (4, N) boxes, by the thresholds of a stock matcher."""
    labels = torch.full_like(boxes[0], BACKGROUND, dtype=torch.long)
    matched = torch.zeros_like(labels)
    if len(targets.boxes):
        iou = ious(targets.boxes, boxes)
        best, matched = iou.max(0)
        positive = best >= rule.thresholds[-2]
        if rule.allow_low_quality_matches:
            positive |= iou.sub_(iou.amax(1, keepdim=True).clamp_(min=1e-12)).amax(0) == 0
        labels = torch.where(positive, targets.classes[matched], labels.where(best < rule.thresholds[1], IGNORED))
    if len(targets.ignored):
        inside = intersections(targets.ignored, boxes).amax(0) > 0.5 * (boxes[2] - boxes[0]) * (boxes[3] - boxes[1])
        labels = labels.masked_fill(inside & (labels == BACKGROUND), IGNORED)
    return labels, matched


def sample(labels: Tensor, count: int, positive_fraction: float) -> tuple[Tensor, Tensor]:
    """Draw `count` positions of each row of labels: positives up to their share, then background.

    Returns the positions and their labels, which are IGNORED where a row has too few to draw from.
    """
    luck = lots(*labels.shape, device=labels.device)
    drawn, positives = luck.where(labels >= 0, -1).topk(min(int(count * positive_fraction), labels.shape[1]))
    luck = luck.where(labels == BACKGROUND, -1).scatter_add_(1, positives, 3.0 * (drawn >= 0))
    drawn, positions = luck.topk(min(count, labels.shape[1]))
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
def reached_iou(deltas: Tensor, target_deltas: Tensor, transform: Box2BoxTransform) -> Tensor:
    """The IoU of the boxes that two sets of (B, S, 4) deltas lead to. It is the same from any box: take a unit one."""
    unit = torch.arange(4, device=deltas.device).div(2, rounding_mode="floor").expand(deltas[..., 0].numel(), 4)
    reached, goals = (Boxes(transform.apply_deltas(each.flatten(0, 1), unit)) for each in (deltas, target_deltas))
    return matched_pairwise_iou(reached, goals).view(deltas.shape[:2])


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


def class_chances(samples: Samples, doubts: list[np.ndarray | None], classes: int, rule: Matcher) -> Tensor:
    """What a head should say of each sample, (B, S, K + 1). Background is the last class, as in Detectron2.

    A positive is surely of its class. Another sample is background, but for the chances of the doubts that it matches.
    """
    chances = (samples.labels[..., None] == torch.arange(classes, device=samples.labels.device)).float()
    for of_image, boxes, labels, rows in zip(chances, samples.boxes, samples.labels, doubts, strict=True):
        if rows is not None and len(rows):
            doubt = torch.from_numpy(rows).to(boxes.device, non_blocking=True)
            iou = ious(doubt[:, :4], boxes.T).T
            matched = (iou >= rule.thresholds[-2]) & (labels[:, None] < 0)
            of_image.scatter_reduce_(1, doubt[:, 5].long().expand_as(matched), matched * doubt[:, 4], "amax")
    chances /= chances.sum(2, keepdim=True).clamp(min=1)
    return torch.cat([chances, 1 - chances.sum(2, keepdim=True)], 2)
