"""How good pseudo labels are. Hidden labels are read here, and nothing here feeds back into training."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ismt.pseudo_labels.fusion import overlaps, pair_up

IOU = 0.5


class Quality:
    """Tallies over the images seen since the last `report`."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = classes
        self.right, self.made, self.true = np.zeros((3, len(classes)))
        self.agreed = self.compared = 0

    def compare(self, per_teacher: Sequence[np.ndarray]) -> None:
        """Count one image's labels that the first two teachers share."""
        if len(per_teacher) > 1:
            self.agreed += 2 * int((pair_up(per_teacher[0], per_teacher[1], IOU) >= 0).sum())
            self.compared += len(per_teacher[0]) + len(per_teacher[1])

    def add(self, taught: Sequence[np.ndarray], hidden: Sequence[dict[str, Any]] | None) -> None:
        """Count one image's selected labels, against its hidden annotations if it has any."""
        if hidden is None:
            return
        rows = np.array([[*box["bbox"], box["iscrowd"], box["category_id"]] for box in hidden]).reshape(-1, 6)
        truth, crowds = rows[rows[:, 4] == 0], rows[rows[:, 4] == 1]
        for labels in taught:
            right = pair_up(labels, truth, IOU) >= 0
            judged = right | ~overlaps(labels, crowds).any(1)
            for tally, boxes in ((self.right, labels[right]), (self.made, labels[judged]), (self.true, truth)):
                np.add.at(tally, boxes[:, 5].astype(int), 1)

    def report(self) -> dict[str, float]:
        """Precision and recall at IoU 0.5, overall and by class, and the first two teachers' agreement."""
        shares: dict[str, tuple[float, float]] = {"agreement": (self.agreed, self.compared)}
        for name, whole in (("precision", self.made), ("recall", self.true)):
            shares[name] = (self.right.sum(), whole.sum())
            shares |= {f"{name}-{label}": (self.right[i], whole[i]) for i, label in enumerate(self.classes)}
        self.right, self.made, self.true = np.zeros((3, len(self.classes)))
        self.agreed = self.compared = 0
        return {f"pseudo/{name}": float(part / whole) for name, (part, whole) in shares.items() if whole}
