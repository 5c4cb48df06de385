"""COCO AP, matched and accumulated by pycocotools."""

import contextlib
import io

import numpy as np
from pycocotools.cocoeval import COCOeval

from ismt.evaluation.boxes import ImageBoxes

# Where each metric lies in pycocotools' (IoU threshold, recall, object size) table of precisions.
METRICS = {
    "AP": np.s_[:, :, 0],
    "AP50": np.s_[0, :, 0],
    "AP75": np.s_[5, :, 0],
    "APs": np.s_[:, :, 1],
    "APm": np.s_[:, :, 2],
    "APl": np.s_[:, :, 3],
}
MAX_DETECTIONS = 100
UNINFORMED_THRESHOLD = 0.5


class _OneClassEval(COCOeval):
    """COCOeval of one class, which spares it the many pairs of an image and a class that hold no box."""

    def __init__(self, images: list[ImageBoxes]) -> None:
        super().__init__(iouType="bbox")
        self.images = images
        self.params.imgIds = list(range(len(images)))
        self.params.catIds = [0]
        self.params.maxDets = [MAX_DETECTIONS]

    def _prepare(self) -> None:
        """The stock method would overwrite "ignore", which marks difficult objects. Ids start at 1: 0 is no match."""
        for index, image in enumerate(self.images):
            self._gts[index, 0] = [box | {"id": number} for number, box in enumerate(image.truth, 1)]
            self._dts[index, 0] = [
                box | {"id": number, "area": box["bbox"][2] * box["bbox"][3]}
                for number, box in enumerate(image.detected, 1)
            ]


def coco_ap(images: list[ImageBoxes]) -> tuple[dict[str, float], np.ndarray]:
    """One class's metrics that have ground truth, in percent, and its detections' (score, is a hit at IoU 0.5)."""
    if not images:
        return {}, np.empty((0, 2))
    evaluation = _OneClassEval(images)
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation.evaluate()
        evaluation.accumulate()
    precision = evaluation.eval["precision"][:, :, 0, :, 0]  # -1 where there is no ground truth
    metrics = {
        name: 100 * float(precision[part].mean()) for name, part in METRICS.items() if precision[part].min() >= 0
    }
    outcomes = [
        np.column_stack([image["dtScores"], image["dtMatches"][0] > 0])[~image["dtIgnore"][0]]
        for image in evaluation.evalImgs[: len(images)]  # The first of the four size ranges takes in every size.
    ]
    return metrics, np.concatenate(outcomes)


def best_threshold(outcomes: np.ndarray, num_objects: int) -> float:
    """The score at which keeping the detections that reach it gives the highest F1."""
    scores, hits = outcomes[np.argsort(-outcomes[:, 0])].T
    if not hits.any():
        return UNINFORMED_THRESHOLD
    f1 = 2 * hits.cumsum() / (np.arange(1, len(hits) + 1) + num_objects)
    f1[:-1][scores[:-1] == scores[1:]] = 0  # No threshold can part equal scores.
    return float(scores[f1.argmax()])
