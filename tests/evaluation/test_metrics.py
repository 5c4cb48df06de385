import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ismt.evaluation.metrics import evaluate

A, B, FAR = [0, 0, 40, 40], [100, 0, 140, 40], [300, 300, 340, 340]


def truth(box, label=0, *, iscrowd=0, difficult=0):
    area = float((box[2] - box[0]) * (box[3] - box[1]))
    return {"bbox": list(box), "category_id": label, "iscrowd": iscrowd, "difficult": difficult, "area": area}


def rows(*detections):
    return np.array(detections, dtype=np.float32).reshape(-1, 6)


def score(annotations, *detections, classes=("cat",), voc=False):
    records = [{"image_id": 0, "annotations": annotations}]
    return evaluate(records, [rows(*detections)], classes, range(len(classes)), voc=voc, output_dir=None)


def test_perfect_detections_of_one_class_score_100_silently(capsys):
    metrics = score([truth(A), truth(B)], [*A, 0.9, 0], [*B, 0.75, 0])
    expected = dict.fromkeys(["AP", "AP50", "AP75", "APm", "AP-cat"], 100) | {"score_threshold": 0.75}
    assert metrics == pytest.approx(expected)
    assert {type(value) for value in metrics.values()} == {float}
    assert capsys.readouterr() == ("", "")


def test_hit_miss_hit_gives_both_kinds_of_ap():
    metrics = score([truth(A), truth(B)], [*A, 0.9, 0], [*FAR, 0.8, 0], [*B, 0.7, 0], voc=True)
    # Precision is 1 up to recall 0.5, and 2/3 beyond.
    assert metrics["AP"] == pytest.approx(100 * (51 + 50 * 2 / 3) / 101)
    assert metrics["VOC07-11pt-AP50"] == pytest.approx(100 * (6 + 5 * 2 / 3) / 11)
    assert metrics["VOC07-11pt-AP50-cat"] == metrics["VOC07-11pt-AP50"]


def test_a_loose_box_counts_at_the_lower_iou_thresholds():
    metrics = score([truth([0, 0, 100, 100])], [0, 0, 100, 72, 0.9, 0], voc=True)
    for prefix in ("", "VOC07-11pt-"):
        assert [metrics[prefix + key] for key in ("AP", "AP50", "AP75")] == pytest.approx([50, 100, 0])


def test_no_detections_give_zero():
    metrics = score([truth(A)], voc=True)
    assert metrics.pop("score_threshold") == 0.5
    assert set(metrics.values()) == {0.0}
    assert {"AP", "AP-cat", "VOC07-11pt-AP50"} <= metrics.keys()


def test_classes_without_ground_truth_are_left_out_of_the_mean():
    annotations = [truth(A, 0), truth(B, 1, difficult=1)]
    metrics = score(annotations, [*A, 0.9, 0], [*FAR, 0.9, 2], classes=("cat", "hard", "wrong", "unseen"), voc=True)
    assert [metrics["AP"], metrics["VOC07-11pt-AP50"]] == pytest.approx([100, 100])
    assert [key for key in metrics if key.startswith("AP-")] == ["AP-cat"]


def test_a_set_of_backgrounds_has_no_ap():
    assert score([], [*A, 0.9, 0], voc=True) == {"score_threshold": 0.5}


@pytest.mark.parametrize(("flag", "expected"), [("iscrowd", 100), ("difficult", 50)])
def test_a_small_box_inside_is_excused_by_a_crowd_but_not_by_a_difficult_object(flag, expected):
    metrics = score([truth(A), truth([200, 200, 400, 400], **{flag: 1})], [*FAR, 0.9, 0], [*A, 0.8, 0])
    assert metrics["AP"] == pytest.approx(expected)


@pytest.mark.parametrize("on_difficult", [[], [[*B, 0.9, 0]]])
def test_a_difficult_object_is_neither_missed_nor_a_false_alarm(on_difficult):
    metrics = score([truth(A), truth(B, difficult=1)], *on_difficult, [*FAR, 0.8, 0], [*A, 0.7, 0], voc=True)
    assert [metrics["AP"], metrics["VOC07-11pt-AP50"]] == pytest.approx([50, 50])


def test_voc_does_not_rematch_a_duplicate_to_a_neighbour():
    # The second box overlaps the taken object most (IoU 0.90), and the free one enough (0.74).
    metrics = score([truth(A), truth([8, 0, 48, 40])], [*A, 0.9, 0], [2, 0, 42, 40, 0.8, 0], voc=True)
    assert metrics["AP50"] == pytest.approx(100)
    assert metrics["VOC07-11pt-AP50"] == pytest.approx(100 * 6 / 11)


@pytest.mark.parametrize(("ymax", "expected"), [(5, 100), (4.9, 0)])
def test_voc_counts_both_edge_pixels_once(ymax, expected):
    # The XML's (1, 1, 10, 10) covers 100 pixels and (1, 1, 10, 5) half of them. A second +1 would let 4.9 pass too.
    metrics = score([truth([0, 0, 10, 10])], [0, 0, 10, ymax, 0.9, 0], voc=True)
    assert metrics["VOC07-11pt-AP50"] == expected


def test_voc_matches_within_each_image():
    records = [
        {"image_id": name, "annotations": [truth(box) for box in boxes]} for name, boxes in enumerate([[A], [], [A]])
    ]
    detections = [rows([*A, 0.9, 0]), rows([*A, 0.8, 0]), rows([*A, 0.7, 0])]
    metrics = evaluate(records, detections, ["cat"], [1], voc=True, output_dir=None)
    assert metrics["VOC07-11pt-AP50"] == pytest.approx(100 * (6 + 5 * 2 / 3) / 11)


def test_the_threshold_has_the_best_f1_over_all_classes():
    # F1 is 2/3 at 0.75. The hit at 0.5 would bring 1, but comes with three false alarms: 4/7.
    detections = [[*A, 0.75, 0], [*B, 0.5, 0], *[[*FAR, 0.5, 1]] * 3]
    assert score([truth(A), truth(B)], *detections, classes=("cat", "dog"))["score_threshold"] == 0.75
    assert score([truth(A), truth(B)], *detections[:3], classes=("cat", "dog"))["score_threshold"] == 0.5


def test_the_results_file_keeps_the_users_ids(tmp_path):
    records = [{"image_id": image_id, "annotations": [truth(B, 1)]} for image_id in ("7", 7, 0)]
    metrics = evaluate(records, [rows([*B, 0.5, 1])] * 3, ["a", "b"], [90, 0], voc=False, output_dir=tmp_path / "new")
    assert metrics["AP"] == pytest.approx(100)
    (written,) = (tmp_path / "new").iterdir()
    assert json.loads(written.read_text()) == [
        {"image_id": image_id, "category_id": 0, "bbox": [100, 0, 40, 40], "score": 0.5} for image_id in ("7", 7, 0)
    ]


def random_image(rng, image_id):
    corners = rng.uniform(0, 100, (rng.integers(1, 7), 2))
    boxes = np.hstack([corners, corners + rng.uniform(10, 150, corners.shape)])
    labels = rng.integers(0, 3, len(boxes))
    annotations = [
        truth(box, label, iscrowd=int(rng.random() < 0.15))
        for box, label in zip(boxes.tolist(), labels.tolist(), strict=True)
    ]
    picks = rng.integers(0, len(boxes), 10)
    scores = rng.random(10).round(1)  # Coarse, so that many tie.
    detections = np.column_stack([boxes[picks] + rng.uniform(-4, 4, (10, 4)), scores, labels[picks]])
    return {"image_id": image_id, "annotations": annotations}, detections.astype(np.float32)


def plain_pycocotools(records, category_ids, results_file):
    annotations = [
        {**each, "image_id": record["image_id"], "category_id": category_ids[each["category_id"]]}
        for record in records
        for each in record["annotations"]
    ]
    for number, each in enumerate(annotations, 1):
        x0, y0, x1, y1 = each["bbox"]
        each.update(id=number, bbox=[x0, y0, x1 - x0, y1 - y0])
    coco = COCO()
    coco.dataset = {
        "images": [{"id": record["image_id"]} for record in records],
        "categories": [{"id": each} for each in category_ids],
        "annotations": annotations,
    }
    coco.createIndex()
    evaluation = COCOeval(coco, coco.loadRes(str(results_file)), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    names = ["AP", "AP50", "AP75", "APs", "APm", "APl"]
    return {name: 100 * value for name, value in zip(names, evaluation.stats[:6], strict=True) if value >= 0}


@settings(derandomize=True, deadline=None, max_examples=20)
@given(seed=st.integers(0, 2**32 - 1), id_type=st.sampled_from([int, str]))
def test_plain_pycocotools_on_the_results_file_agrees(tmp_path_factory, seed, id_type):
    rng = np.random.default_rng(seed)
    records, detections = zip(*[random_image(rng, id_type(each)) for each in rng.permutation(20)[:6]], strict=True)
    folder = tmp_path_factory.mktemp("inference")
    metrics = evaluate(records, detections, ["a", "b", "c"], [90, 0, 7], voc=False, output_dir=folder)
    expected = plain_pycocotools(records, [90, 0, 7], folder / "coco_instances_results.json")
    overall = {key: value for key, value in metrics.items() if key.startswith("AP") and "-" not in key}
    assert overall == pytest.approx(expected, abs=1e-9)
