"""Who teaches whom, gradient accumulation and the schedule."""

import json
from contextlib import ExitStack

import numpy as np
import pytest
import torch

from ismt.config_files import load_config
from ismt.data.splits import load_splits
from ismt.engine.run import Run
from ismt.engine.solver import rate_factor
from ismt.engine.stopping import StopRequest
from ismt.pseudo_labels.memory import Entry
from tests.training import pairs, write_coco

HEADS = ["FCROIHeads", "ConvROIHeads", "ResidualROIHeads"]


def one_step(config, folder, passes):
    """A semi-supervised step on 4 + 4 images, with a loss whose gradient is each image's mean pixel."""
    settings = {
        "OUTPUT_DIR": folder,
        "ISMT.BURN_IN_ITERS": 0,
        "SOLVER.MICRO_BATCHES": passes,
        "SOLVER.IMS_PER_BATCH": 4,
        "SOLVER.UNLABELED_IMS_PER_BATCH": 4,
        "MODEL.RESNETS.NORM": "FrozenBN",
        "SOLVER.OPTIMIZER": "SGD",
        "SOLVER.WARMUP_ITERS": 0,
        "SOLVER.WEIGHT_DECAY": 0,
        "SOLVER.CLIP_GRADIENTS.ENABLED": False,
    }
    cfg = load_config(config, pairs(settings))
    run = Run(cfg, load_splits(cfg), torch.device("cpu"), StopRequest())
    student, teacher = (next(heads.parameters()) for heads in (run.model.roi_heads, run.model.teacher["roi_heads"]))
    before, calls = student.detach().clone(), []

    def losses(lessons):
        calls.append(call := [(bool(lesson.head_targets), lesson.image.float().mean().item()) for lesson in lessons])
        return torch.stack([student.sum() * mean for _, mean in call])[:, None] * torch.eye(4)[0]

    run.model.forward = losses
    with ExitStack() as cleanup:
        run.build_trainer(cleanup).run_step()
    return calls, (before - student.detach()) / cfg.SOLVER.BASE_LR, (before - teacher) / cfg.SOLVER.BASE_LR


def head_gradients(config, folder, classes, *more, also=()):
    """Each student's gradient in a step whose teachers all see one box, and give it these classes."""
    settings = {"OUTPUT_DIR": folder, "ISMT.BURN_IN_ITERS": 0, "ISMT.HEADS": HEADS[: len(classes)]}
    cfg = load_config(config, [*pairs(settings), *more])
    run = Run(cfg, load_splits(cfg), torch.device("cpu"), StopRequest())
    for teacher, category in zip(run.model.teacher["roi_heads"], classes, strict=True):
        box = np.array([[5, 5, 30, 30, 0.99, category], *also], np.float32)
        teacher.detect = lambda pooled, proposals, *_, box=box: [box] * len(proposals)
    with ExitStack() as cleanup:
        trainer = run.build_trainer(cleanup)
        trainer.solver.clear = lambda: None
        trainer.solver.step = lambda *_: None
        trainer.run_step()
    return [head.box_predictor.cls_score.weight.grad for head in run.model.roi_heads]


@pytest.mark.parametrize(
    "classes, affected",
    [([1], [True]), ([1, 0], [False, True]), ([0, 1], [True, False]), ([0, 0, 1], [False, True, False])],
)
def test_a_teacher_changes_only_the_student_before_it(tiny_config, tmp_path, classes, affected):
    usual, changed = (head_gradients(tiny_config, tmp_path, given) for given in ([0] * len(classes), classes))
    assert [not torch.equal(*pair) for pair in zip(usual, changed, strict=True)] == affected


@pytest.mark.parametrize("classes", [[1, 0], [0, 1]])
def test_with_a_consensus_each_teacher_changes_every_student(tiny_config, tmp_path, classes):
    usual, changed = (
        head_gradients(tiny_config, tmp_path, each, "ISMT.CONSENSUS", "True") for each in ([0, 0], classes)
    )
    assert not any(torch.equal(*pair) for pair in zip(usual, changed, strict=True))


@pytest.mark.parametrize("doubts, changed", [(True, True), (False, False)])
def test_a_box_below_the_threshold_is_taught_only_as_a_doubt(tiny_config, tmp_path, doubts, changed):
    settings = ("ISMT.TEACH_DOUBTS", str(doubts), "ISMT.SCORE_THRESHOLD", "0.9")
    weak = [[x, y, x + 20, y + 20, 0.5, 1] for x in range(0, 40, 7) for y in range(0, 40, 7)]
    usual, other = (head_gradients(tiny_config, tmp_path, [0], *settings, also=also) for also in ([], weak))
    assert torch.equal(usual[0], other[0]) != changed


@pytest.mark.parametrize(
    "empty_below, scores, expected",
    [
        (0.4, [0.9, 0.9, 0.2, 0.2], ["box", "box", "background", "background"]),
        (0.0, [0.9, 0.9, 0.2, 0.2], ["box", "box", None, None]),
        (0.4, [0.2, 0.2, 0.9, 0.2], ["background", None, "box", None]),
        (0.4, [0.2] * 4, [None] * 4),
        (0.4, [0.9, 0.9, 0.5, 0.2], ["box", "box", None, "background"]),
    ],
    ids=["on", "off", "no more than have boxes", "nothing found", "a doubt is not empty"],
)
def test_empty_images_are_taught_as_background(tiny_config, tmp_path, empty_below, scores, expected):
    settings = {"OUTPUT_DIR": tmp_path, "ISMT.BURN_IN_ITERS": 0, "SOLVER.UNLABELED_IMS_PER_BATCH": 4}
    settings |= {"ISMT.FUSION": "fixed", "ISMT.SCORE_THRESHOLD": 0.3, "ISMT.TEACH_DOUBTS": True}
    cfg = load_config(tiny_config, pairs(settings | {"ISMT.EMPTY_BELOW": empty_below}))
    run = Run(cfg, load_splits(cfg), torch.device("cpu"), StopRequest())
    with ExitStack() as cleanup:
        trainer = run.build_trainer(cleanup)
        samples, curator = next(trainer.batches).unlabeled, trainer.labeler.curator
        curator._thresholds[:] = 0.7
        for sample, score in zip(samples, scores, strict=True):
            labels = [np.array([[5, 5, 30, 30, score, 0]], np.float32)] * 2
            curator.memory.write([Entry(run.splits.unlabeled[sample.position]["key"], "", "", 0, 48, 64, labels)])
        lessons = trainer.labeler.lessons(samples)
    assert [lesson and ("box" if len(lesson.targets) else "background") for lesson in lessons] == expected
    for lesson in (lesson for lesson, kind in zip(lessons, expected, strict=True) if kind == "background"):
        assert lesson.head_doubts[0][:, 4] == pytest.approx([0.1])
        assert (run.model([lesson])[0] > 0).tolist() == [True, False, True, False]


def test_empty_labeled_images_do_not_lower_the_box_rate(tiny_config, tmp_path):
    path = write_coco(tmp_path / "labeled/labels.json", range(8))
    content = json.loads(path.read_text())
    path.write_text(json.dumps(content | {"annotations": content["annotations"][:4]}))
    settings = {"OUTPUT_DIR": tmp_path, "DATASETS.TRAIN": path, "ISMT.BOX_RATE": 0.8}
    cfg = load_config(tiny_config, pairs(settings))
    run = Run(cfg, load_splits(cfg), torch.device("cpu"), StopRequest())
    with ExitStack() as cleanup:
        assert len(run.splits.labeled) == 8
        assert run.build_trainer(cleanup).labeler.curator._wanted.tolist() == [0.4, 0.4]


@pytest.mark.parametrize("passes, lanes, sizes", [(1, 1, [8]), (4, 1, [2] * 4), (1, 2, [4, 4]), (4, 2, [2] * 4)])
def test_micro_batches_and_lanes_make_one_step_with_the_mean_gradient(
    tiny_config, tmp_path, request, passes, lanes, sizes
):
    if lanes == 2:
        request.getfixturevalue("two_threads")
    calls, student_move, teacher_move = one_step(tiny_config, tmp_path, passes)
    assert [len(call) for call in calls] == sizes
    gradient = sum(mean * (2 if unlabeled else 1) for call in calls for unlabeled, mean in call) / 4
    assert student_move.mean().item() == pytest.approx(gradient, rel=1e-4)
    assert teacher_move.mean().item() == pytest.approx(0.01 * gradient, rel=1e-3)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.5, 0.75, 1, 1, 1]),
        ({"SOLVER.STEPS": [50]}, [0.5, 0.75, 1, 0.1, 0.1]),
        ({"SOLVER.DECAY_SHARE": 0.5}, [0.5, 0.75, 1, 1, 0.5]),
        ({"SOLVER.LR_SCHEDULER_NAME": "WarmupCosineLR"}, [0.5, 0.7316, 0.9045, 0.5, 0.1464]),
    ],
)
def test_the_rate_follows_its_schedule(settings, expected):
    solver = load_config(
        "small/ismt.yaml", pairs(settings | {"SOLVER.MAX_ITER": 100, "SOLVER.WARMUP_FACTOR": 0.5})
    ).SOLVER
    assert [rate_factor(solver, step) for step in (0, 10, 20, 50, 75)] == pytest.approx(expected, abs=1e-4)
