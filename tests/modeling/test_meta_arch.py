import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from ismt.config_files import load_config
from ismt.errors import UserError
from ismt.modeling.meta_arch import InteractiveRCNN, Lesson

HEADS = ["FCROIHeads", "ConvROIHeads", "ResidualROIHeads"]
BOXES = np.array([[8, 10, 50, 44, 1], [30, 2, 90, 60, 2]], np.float32)
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")),
]


def build(*settings, config="quickstart.yaml"):
    torch.manual_seed(0)
    return InteractiveRCNN(
        load_config(config, ["MODEL.ROI_HEADS.NUM_CLASSES", "3", "MODEL.PRECISION", "fp32", *settings])
    )


def picture(height=64, width=96):
    return torch.randint(256, (3, height, width), dtype=torch.uint8)


@pytest.mark.parametrize("heads", [1, 2, 3])
def test_every_student_parameter_gets_a_gradient_and_no_teacher_does(heads):
    model = build("ISMT.HEADS", str(HEADS[:heads]), "ISMT.EMA_WHOLE_MODEL", "True").train()
    assert len(model.label([picture()])[0]) == heads
    model([Lesson(picture(), BOXES[:0]), Lesson(picture(96, 64), BOXES[:1], [BOXES[:1]] * heads)]).sum().backward()
    for name, parameter in model.named_parameters():
        assert (parameter.grad is None) == name.startswith("teacher."), name


def test_teachers_in_two_lanes_label_each_image_as_they_do_alone(two_threads):
    model = build().train()
    images = [picture(*size) for size in [(96, 64), (64, 96), (64, 96), (96, 64), (64, 96)]]
    threads = set()
    model.backbone.register_forward_hook(lambda *_: threads.add(torch.get_num_threads()))
    together = model.label(images)
    assert threads == {1} and model.backbone.training
    for image, found in zip(images, together, strict=True):
        for got, wanted in zip(found, model.label([image])[0], strict=True):
            np.testing.assert_allclose(got[:20, 4], wanted[:20, 4], atol=1e-5)


def test_teachers_get_no_dropblock_while_students_do():
    model, image = build().train(), picture()
    pooled = torch.randn(8, 32, 7, 7)
    for student, teacher in zip(model.roi_heads, model.teacher["roi_heads"], strict=True):
        assert not torch.equal(student(pooled, 1)[0], student(pooled, 1)[0])
        assert torch.equal(teacher(pooled, 1)[0], student.eval()(pooled, 1)[0])
    first, second = (model.train().label([image])[0] for _ in range(2))
    assert all(len(a) and np.array_equal(a, b) for a, b in zip(first, second, strict=True))
    assert model.backbone.training


def test_the_least_score_that_is_tested_changes_no_pseudo_label():
    image = picture()
    usual, strict = (build("MODEL.ROI_HEADS.SCORE_THRESH_TEST", least).label([image])[0] for least in ("0.05", "0.9"))
    assert all(len(a) and np.array_equal(a, b) for a, b in zip(usual, strict, strict=True))


def test_a_head_with_no_pseudo_box_learns_nothing_from_the_image():
    model = build().train()
    model([Lesson(picture(), BOXES, [BOXES[:0], BOXES])]).sum().backward()
    assert [any(p.grad.any() for p in head.parameters()) for head in model.roi_heads] == [False, True]


@pytest.mark.parametrize("shared, learning", [(False, [False, True, False]), (True, [True] * 3)])
def test_which_classes_regressors_learn_from_a_box(shared, learning):
    model = build("ISMT.SHARE_REGRESSION", str(shared)).train()
    model([Lesson(picture(), BOXES[:1])]).sum().backward()
    assert model.roi_heads[0].box_predictor.bbox_pred.weight.grad.view(3, -1).any(1).tolist() == learning


def test_an_rpn_that_learns_ious_is_less_sure_of_an_object():
    def push(setting):
        model = build("ISMT.RPN_LEARNS_IOU", setting).train()
        model([Lesson(picture(), BOXES)]).sum().backward()
        return -model.proposal_generator.rpn_head.objectness_logits.bias.grad.sum()

    assert push("True") < push("False")


def test_doubts_reach_the_head_that_they_are_for():
    def gradients(*doubts):
        model = build().train()
        model([Lesson(picture(), BOXES[:1], [BOXES[:1]] * 2, doubts)]).sum().backward()
        return [head.box_predictor.cls_score.bias.grad for head in model.roi_heads]

    doubt = np.array([[x, y, x + 32, y + 32, 0.25, 2] for x in range(0, 70, 8) for y in range(0, 40, 8)], np.float32)
    usual, changed = gradients(), gradients(doubt[:0], doubt)
    assert torch.equal(changed[0], usual[0]) and changed[1][2] < usual[1][2]


def test_losses_come_back_in_the_order_of_the_lessons():
    lessons = [Lesson(picture(), BOXES[:0]), Lesson(picture(96, 64), BOXES[:1]), Lesson(picture(), BOXES[:0])]
    assert (build().train()(lessons)[:, 1] > 0).tolist() == [False, True, False]


@pytest.mark.parametrize("whole", [False, True])
def test_only_the_chosen_parts_are_averaged(whole):
    model = build("ISMT.EMA_WHOLE_MODEL", str(whole))
    before = {name: value.clone() for name, value in model.state_dict().items()}
    for name, value in model.state_dict().items():
        if not name.startswith("teacher.") and value.is_floating_point():
            value += 1
    model.move_teachers(0.75)
    assert set(model.teacher) == ({"backbone", "proposal_generator", "roi_heads"} if whole else {"roi_heads"})
    for name, value in model.teacher.state_dict().items():
        if value.is_floating_point():
            torch.testing.assert_close(value, before[f"teacher.{name}"] + 0.25)


def test_with_live_batch_norm_and_no_decay_the_teacher_detects_what_its_student_would():
    whole, shared = build("ISMT.EMA_WHOLE_MODEL", "True").train(), build().train()
    images = [picture(), picture()]
    for model in (whole, shared):
        model([Lesson(image, BOXES) for image in images])
        model.move_teachers(0)
    np.testing.assert_array_equal(whole.detect(images[:1])[0][0], shared.detect(images[:1])[0][0])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_keeps_results_in_fp32_and_near_it(device, precision):
    image = picture()
    low, full = build("MODEL.PRECISION", precision).to(device).train(), build().to(device).train()
    found = low.detect([image])[0][0]  # under no_grad first, as in a step
    assert found.dtype == np.float32 and len(np.unique(found[:, 4])) > 0.9 * len(found)
    losses = []
    for model in (low, full):
        torch.manual_seed(1)
        losses.append(model([Lesson(image, BOXES)]))
    torch.testing.assert_close(losses[0][0, :3], losses[1][0, :3], rtol=0.1, atol=0.02)
    losses[0].sum().backward()
    assert all(p.grad.dtype == torch.float32 for p in low.parameters() if p.requires_grad)


@pytest.mark.parametrize("config, channels", [("small/ismt.yaml", 96), ("coco/ismt_10pct.yaml", 256)])
def test_the_second_head_costs_one_to_two_times_the_first(config, channels):
    costs = []
    for head in build(config=config).roi_heads:
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            head(torch.zeros(1, channels, 7, 7), 1)
        costs.append(counter.get_total_flops())
    assert 1 <= costs[1] / costs[0] <= 2


def test_an_unknown_head_is_named():
    with pytest.raises(UserError, match="Nonesuch"):
        build("ISMT.HEADS", "Nonesuch")
