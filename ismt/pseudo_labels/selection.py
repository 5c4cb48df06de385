"""Which stored boxes are good enough to teach, and to whom."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

T = TypeVar("T")
BINS = 200
# Thresholds follow about this many of the latest images.
HORIZON = 1000


def select(per_teacher: Sequence[np.ndarray], thresholds: np.ndarray, passing: bool = True) -> list[np.ndarray]:
    """Each teacher's labels that score above its threshold for their class, or else the others.

    `thresholds` is (teachers, classes).
    """
    pairs = zip(per_teacher, thresholds, strict=True)
    return [labels[(labels[:, 4] > of_class[labels[:, 5].astype(int)]) == passing] for labels, of_class in pairs]


def interact(per_teacher: Sequence[T]) -> list[T]:
    """Section 3.3: student k learns from teacher k + 1, and the last student from the first teacher."""
    return [*per_teacher[1:], per_teacher[0]]


class ScoreHistogram:
    """The scores of recent labels, by teacher and class, for thresholds that pass a wanted number of boxes."""

    def __init__(self, teachers: int, classes: int, floor: float) -> None:
        self.floor = floor
        self.counts = np.zeros((teachers, classes, BINS))
        self.images = 0.0

    def add(self, images: Sequence[Sequence[np.ndarray]]) -> None:
        """Count images' labels. One with no box above the floor is left out: it must not lower the thresholds."""
        images = [image for image in images if any((labels[:, 4] > self.floor).any() for labels in image)]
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
