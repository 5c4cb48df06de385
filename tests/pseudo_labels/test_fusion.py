import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.ops import batched_nms

from ismt.pseudo_labels.fusion import MAX_BOXES, NO_LABELS, fuse_by_average, fuse_by_nms, nms
from ismt.pseudo_labels.quality import Quality
from ismt.pseudo_labels.selection import ScoreHistogram, interact, select


def labels(*rows):
    return np.array(rows, np.float32).reshape(-1, 6)


def test_equation_2():
    stored = labels([0, 0, 10, 10, 0.92, 0], [20, 0, 30, 10, 0.99, 0], [40, 0, 50, 10, 0.91, 1])
    detected = labels(
        [1, 0, 11, 10, 0.95, 0],  # IoU 9/11 with a weaker box, which it replaces
        [21, 0, 31, 10, 0.93, 0],  # the same with a stronger one, which stays
        [20, 0, 30, 10, 0.94, 1],  # another class
        [44, 0, 54, 10, 0.96, 1],  # IoU 6/14: another object
    )
    wanted = [stored[1], detected[3], detected[0], detected[2], stored[2]]
    np.testing.assert_array_equal(fuse_by_nms(stored, detected, 0.5), wanted)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(seed=st.integers(0, 10**6), count=st.integers(0, 60))
def test_nms_equals_torchvisions_and_fusing_again_changes_nothing(seed, count):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 30, (count, 2))
    rows = labels(
        *np.column_stack(
            [corners, corners + rng.uniform(1, 30, (count, 2)), rng.random(count), rng.integers(2, size=count)]
        )
    )
    kept, tensor = nms(rows, 0.5), torch.from_numpy(rows)
    np.testing.assert_array_equal(kept, rows[batched_nms(tensor[:, :4], tensor[:, 4], tensor[:, 5], 0.5).numpy()])
    np.testing.assert_array_equal(fuse_by_nms(kept, rows, 0.5), kept)


def test_an_image_holds_only_its_best_boxes():
    rows = labels(*([10 * i, 0, 10 * i + 5, 5, i / 300, 0] for i in range(300)))
    np.testing.assert_array_equal(fuse_by_nms(rows[:150], rows[150:], 0.5), rows[::-1][:MAX_BOXES])


def test_averaging_blends_matched_boxes_and_fades_the_rest():
    stored = labels([0, 0, 10, 10, 0.9, 0], [20, 0, 30, 10, 0.8, 0])
    detected = labels([2, 0, 12, 10, 0.3, 0], [40, 0, 50, 10, 0.6, 1])
    wanted = labels([0.5, 0, 10.5, 10, 0.6, 0], [20, 0, 30, 10, 0.4, 0], [40, 0, 50, 10, 0.3, 1])
    np.testing.assert_allclose(fuse_by_average(stored, detected, 0.5), wanted, rtol=1e-6)
    assert fuse_by_average(NO_LABELS, NO_LABELS, 0.5).shape == (0, 6)


@pytest.mark.parametrize("teachers, students", [("a", "a"), ("ab", "ba"), ("abc", "bca")])
def test_each_student_gets_the_next_teachers_labels(teachers, students):
    assert interact(teachers) == list(students)


def test_thresholds_pass_the_wanted_rate_and_empty_images_do_not_lower_them():
    images = [
        [labels([0, 0, 1, 1, 0.5 + i / 200, 0], [0, 0, 1, 1, 0.1, 1])]
        for i in np.random.default_rng(0).permutation(100)
    ]
    histogram = ScoreHistogram(1, 2, floor=0.3)
    histogram.add(images)
    histogram.add([[labels([0, 0, 1, 1, 0.2, 0])]] * 500)
    thresholds = histogram.thresholds(np.array([0.25, 1.0]))
    assert thresholds[0].tolist() == pytest.approx([0.875, 0.3], abs=0.006)
    assert sum(len(select(image, thresholds)[0]) for image in images) == pytest.approx(25, abs=1)


def test_quality_counts_each_true_box_once_and_spares_crowds():
    def box(x, category, crowd=0):
        return {"bbox": [x, 0, x + 10, 10], "category_id": category, "iscrowd": crowd}

    quality = Quality(["cat", "dog"])
    first = labels([0, 0, 10, 10, 0.9, 0], [1, 0, 11, 10, 0.8, 0], [62, 2, 66, 6, 0.8, 1])
    quality.compare([first, first[:1]])
    quality.add([first, first[:1]], [box(0, 0), box(20, 1), box(60, 1, crowd=1)])
    assert quality.report() == pytest.approx(
        {
            "pseudo/agreement": 2 / 4,
            "pseudo/precision": 2 / 3,
            "pseudo/precision-cat": 2 / 3,
            "pseudo/recall": 2 / 4,
            "pseudo/recall-cat": 1,
            "pseudo/recall-dog": 0,
        }
    )
    assert quality.report() == {}
