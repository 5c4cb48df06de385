"""The paper's equations, against values worked by hand."""

import math

import numpy as np
import pytest
import torch
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher

from ismt.modeling.dropblock import DropBlock
from ismt.modeling.ema import burn_in_decay, move_teacher
from ismt.modeling.losses import class_loss, detection_loss, total_loss
from ismt.modeling.matching import BACKGROUND, IGNORED, Samples, class_chances, reached_iou


def test_equations_1_and_3():
    # One positive of class 0 with p = 1/2, one background with p = 1/4, and a sample that does not count.
    logits = torch.tensor([[[2.0, 1, 1], [1, 2, 1], [1, 1, 9]]]).log()
    labels = torch.tensor([[0, BACKGROUND, IGNORED]])
    deltas = torch.tensor([[[0.5, -0.25, 0, 1], [9, 9, 9, 9], [9, 9, 9, 9]]])
    goals = torch.tensor([[[0.0, 0.25, 0, 0.5], [0, 0, 0, 0], [0, 0, 0, 0]]])
    chances = torch.eye(3)[None, [0, 2, 2]]
    cls, box = detection_loss(class_loss(logits, chances, 0), deltas[:, :, None], goals, labels, beta=0)
    assert cls.item() == pytest.approx((math.log(2) + math.log(4)) / 2)
    assert box.item() == pytest.approx((0.5 + 0.5 + 0 + 0.5) / 2)


def test_focal_loss_discounts_easy_samples():
    logits = torch.tensor([[[3.0, 1]]]).log()
    assert class_loss(logits, torch.tensor([[[1.0, 0]]]), 2).item() == pytest.approx(0.25**2 * math.log(4 / 3))


def test_a_region_on_a_doubted_box_learns_its_chance():
    boxes = torch.tensor([[[0.0, 0, 10, 10], [0, 0, 10, 10], [0, 0, 10, 30], [20, 0, 30, 10]]] * 2)
    samples = Samples(None, boxes, torch.tensor([[1, *[BACKGROUND] * 3]] * 2), None)
    doubts = np.array(
        [[0, 0, 10, 12, 0.2, 0], [0, 0, 12, 10, 0.3, 0], [20, 0, 30, 10, 0.9, 0], [20, 0, 30, 10, 0.6, 1]]
    )
    chances = class_chances(samples, [doubts.astype(np.float32), None], 2, Matcher([0.5], [0, 1]))
    torch.testing.assert_close(chances[0], torch.tensor([[0, 1, 0], [0.3, 0, 0.7], [0, 0, 1], [0.6, 0.4, 0]]))
    assert chances[1].tolist() == [[0, 1, 0], *[[0, 0, 1]] * 3]


def test_the_iou_that_deltas_reach_is_that_of_their_boxes():
    transform, anchor = Box2BoxTransform((10, 10, 5, 5)), torch.tensor([[3.0, 5, 40, 22]])
    reached, goal = (
        transform.get_deltas(anchor, torch.tensor([box]))[None] for box in ([0.0, 0, 20, 10], [10.0, 0, 40, 10])
    )
    assert reached_iou(reached, goal, transform).item() == pytest.approx(0.25)


def test_equation_4():
    teacher, student = [torch.tensor([1.0, -2])], [torch.tensor([3.0, 8])]
    move_teacher(teacher, student, 0.99)
    assert teacher[0].tolist() == pytest.approx([1.02, -1.9])
    move_teacher(teacher, student, 0)
    assert teacher[0].tolist() == student[0].tolist() == [3, 8]


def test_the_burn_ins_decay_rises_from_zero_but_never_above_the_runs():
    assert [burn_in_decay(0.9999, step) for step in (0, 10, 90, 5000)] == [0, 0.5, 0.9, 0.99]
    assert burn_in_decay(0, 5000) == 0


def test_equation_5():
    assert total_loss(torch.tensor([1.0, 0.5]), torch.tensor([0.25, 2]), 2).item() == 6


@pytest.mark.parametrize("rate, size", [(0.3, 3), (0.1, 1), (0.5, 4)])
def test_dropblock_drops_its_rate_in_whole_blocks_and_keeps_each_cells_mean(rate, size):
    torch.manual_seed(0)
    block = DropBlock(rate, size, 7)
    dropped = block(torch.ones(20000, 2, 7, 7))
    holes = (dropped == 0).float()
    assert holes.mean().item() == pytest.approx(rate, abs=0.01)
    assert dropped.mean().item() == pytest.approx(1, abs=0.02)
    assert dropped.mean((0, 1)).flatten().tolist() == pytest.approx([1] * 49, abs=0.05)
    whole_blocks = (torch.nn.functional.avg_pool2d(holes, size, 1) == 1).float()
    assert torch.equal(
        torch.nn.functional.max_pool2d(torch.nn.functional.pad(whole_blocks, [size - 1] * 4), size, 1), holes
    )
    assert not torch.equal(holes[:, 0], holes[:, 1])
    assert torch.equal(block.eval()(holes), holes)
