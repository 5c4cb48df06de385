"""How a teacher's new detections meet the labels that its memory holds (section 3.2)."""

from collections.abc import Callable, Sequence

import numpy as np

NO_LABELS = np.zeros((0, 6), np.float32)
# So that the memory's size levels off however often an image is seen.
MAX_BOXES = 100


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The IoU (n, m) of two sets of labels; zero between different classes."""
    a, b = first.T[:, :, None], second.T[:, None]
    width, height = np.maximum(np.minimum(a[2:4], b[2:4], order="C") - np.maximum(a[:2], b[:2], order="C"), 0)
    shared = width * height
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared
    return shared / np.maximum(union, 1e-9) * (a[5] == b[5])


def nms(labels: np.ndarray, iou: float) -> np.ndarray:
    """Per-class non-maximum suppression, best first. Of equal scores the earlier wins, on every machine."""
    labels = labels[np.argsort(-labels[:, 4], kind="stable")]
    kept = np.ones(len(labels), bool)
    for better, worse in np.argwhere(overlaps(labels, labels) > iou).tolist():
        if better < worse and kept[better]:
            kept[worse] = False
    return labels[kept][:MAX_BOXES]


def fuse_by_nms(stored: np.ndarray, detected: np.ndarray, iou: float) -> np.ndarray:
    """Equation 2: NMS(CAT(stored, detected))."""
    return nms(np.concatenate([stored, detected]), iou)


def pair_up(first: np.ndarray, second: np.ndarray, iou: float) -> np.ndarray:
    """For each label of `first` in turn, the free label of `second` that overlaps it most, above `iou`; else -1."""
    overlap = overlaps(first, second)
    rows, columns = np.nonzero(overlap > iou)
    partners = [-1] * len(first)
    for row, _, column in sorted(zip(rows.tolist(), (-overlap[rows, columns]).tolist(), columns.tolist(), strict=True)):
        if partners[row] < 0 and column not in partners:
            partners[row] = column
    return np.array(partners, int)


def fuse_by_average(stored: np.ndarray, detected: np.ndarray, iou: float, share: float = 0.5) -> np.ndarray:
    """Average a box's two sightings, the new one by `share`. A side that lacks a box gives it a score of 0.

    Positions are weighted by score.
    """
    stored, detected = stored.copy(), detected.copy()
    stored[:, 4] *= 1 - share
    detected[:, 4] *= share
    partners = pair_up(detected, stored, iou)
    new, old = detected[partners >= 0], stored[partners[partners >= 0]]
    scores = new[:, 4:5] + old[:, 4:5]
    boxes = (new[:, :4] * new[:, 4:5] + old[:, :4] * old[:, 4:5]) / scores
    lone = [detected[partners < 0], np.delete(stored, partners[partners >= 0], axis=0)]
    return nms(np.concatenate([np.hstack([boxes, scores, new[:, 5:]]), *lone]), iou)


def consensus(per_teacher: Sequence[np.ndarray], iou: float) -> np.ndarray:
    """The mean of the teachers' labels of one image. A box scores high only if they agree on it."""
    mean = per_teacher[0]
    for count, labels in enumerate(per_teacher[1:], 2):
        mean = fuse_by_average(mean, labels, iou, share=1 / count)
    return mean


FUSIONS: dict[str, Callable[[np.ndarray, np.ndarray, float], np.ndarray]] = {
    "nms": fuse_by_nms,
    "average": fuse_by_average,
    "latest": lambda stored, detected, iou: detected,
    "fixed": lambda stored, detected, iou: stored,
}


def union(per_teacher: Sequence[np.ndarray], iou: float) -> np.ndarray:
    """The teachers' labels of one image as one set: what the RPN learns from, and what is exported."""
    return nms(np.concatenate(per_teacher), iou)
