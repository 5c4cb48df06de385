"""Which stored boxes are good enough to teach, and to whom."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")
BINS = 200
# Thresholds follow about this many of the latest images.
HORIZON = 1000


class Selection(NamedTuple):
    """An image's stored boxes, for each teacher or for their consensus."""

    labels: list[np.ndarray]  # those that pass the thresholds
    doubts: list[np.ndarray]  # the others
    empty: bool


def select(per_teacher: Sequence[np.ndarray], thresholds: np.ndarray, passing: bool = True) -> list[np.ndarray]:
    """Each teacher's labels that score above its threshold for their class, or else the others.

    `thresholds` is (teachers, classes).
    """
    pairs = zip(per_teacher, thresholds, strict=True)
    return [labels[(labels[:, 4] > of_class[labels[:, 5].astype(int)]) == passing] for labels, of_class in pairs]


def top_score(per_teacher: Sequence[np.ndarray]) -> float:
    return max(float(labels[:, 4].max(initial=0)) for labels in per_teacher)


def seems_empty(per_teacher: Sequence[np.ndarray], empty_below: float) -> bool:
    return top_score(per_teacher) < empty_below


def labels_and_doubts(per_teacher: Sequence[np.ndarray], thresholds: np.ndarray, empty_below: float) -> Selection:
    """A weak box is trusted only in an image that has a strong one too.

    Otherwise all are doubts, and their scores are lowered: taught as they are, they would never fade.
    """
    if seems_empty(per_teacher, empty_below):
        fade = np.array([1, 1, 1, 1, top_score(per_teacher) / empty_below, 1], np.float32)
        return Selection([labels[:0] for labels in per_teacher], [labels * fade for labels in per_teacher], empty=True)
    return Selection(select(per_teacher, thresholds), select(per_teacher, thresholds, passing=False), empty=False)


def background_views(
    views: Sequence[Sequence[T]], labels: Mapping[T, Sequence[np.ndarray]], empty: Container[T]
) -> list[T]:
    """The empty images whose views have no label. A view lists its own image, and then any that is blended into it.

    They are no more than the views with labels, or teachers that find little would be taught to find nothing.
    """
    bare = [images[0] for images in views if not any(len(rows) for image in images for rows in labels[image])]
    return [image for image in bare if image in empty][: len(views) - len(bare)]


def interact(per_teacher: Sequence[T]) -> list[T]:
    """Section 3.3: student k learns from teacher k + 1, and the last student from the first teacher."""
    return [*per_teacher[1:], per_teacher[0]]


class ScoreHistogram:
    """The scores of recent labels, by teacher and class, for thresholds that pass a wanted number of boxes."""

    def __init__(self, teachers: int, classes: int, floor: float) -> None:
        self.floor = floor
        self.counts = np.zeros((teachers, classes, BINS))
        self.images = 0.0

    def add(self, images: Sequence[Sequence[np.ndarray]], empty_below: float = 0) -> None:
        """Count images' labels. Empty images are left out: they must not lower the thresholds."""
        images = [image for image in images if top_score(image) > self.floor and not seems_empty(image, empty_below)]
        fade = (1 - 1 / HORIZON) ** len(images)
        self.counts *= fade
        self.images = self.images * fade + len(images)
        for image in images:
            for counts, labels in zip(self.counts, image, strict=True):
                np.add.at(counts, (labels[:, 5].astype(int), (labels[:, 4] * BINS).astype(int).clip(max=BINS - 1)), 1)

    def thresholds(self, boxes_per_image: np.ndarray) -> np.ndarray:
        """The highest thresholds that pass each class's wanted boxes per image, but none below the floor."""
        passed = self.counts[..., ::-1].cumsum(2)
        enough = (passed >= boxes_per_image[:, None] * self.images).sum(2)
        return np.maximum((enough - 1) / BINS, self.floor)
