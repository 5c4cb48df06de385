"""The 11-point AP of the VOC2007 development kit.

The kit counts both edge pixels into a box: its width is xmax - xmin + 1. Records hold xmin - 1 and ymin - 1, so
ordinary IoU on them is the kit's.
"""

import numpy as np
from pycocotools import mask

from ismt.evaluation.boxes import ImageBoxes

IOU_THRESHOLDS = np.arange(50, 100, 5) / 100
RECALLS = np.arange(11) / 10


def voc_ap(images: list[ImageBoxes]) -> dict[str, float]:
    """One class's 11-point AP50, AP75 and their mean over IoU 0.5 to 0.95, in percent. Empty with no ground truth."""
    objects = [box for image in images for box in image.truth]
    ignored = np.array([box["ignore"] for box in objects], dtype=bool)
    if ignored.all():
        return {}
    nearest, overlap = _nearest_objects(images)
    ap = [_eleven_point_ap(nearest, overlap >= threshold, ignored) for threshold in IOU_THRESHOLDS]
    return {"VOC07-11pt-AP": float(np.mean(ap)), "VOC07-11pt-AP50": ap[0], "VOC07-11pt-AP75": ap[5]}


def _nearest_objects(images: list[ImageBoxes]) -> tuple[np.ndarray, np.ndarray]:
    """For each detection, best score first: the index of the object that it overlaps most, and their IoU."""
    rows = []
    first = 0
    for image in images:
        if image.detected and image.truth:
            detected, truth = ([box["bbox"] for box in boxes] for boxes in (image.detected, image.truth))
            iou = mask.iou(detected, truth, [0] * len(truth))
            rows += list(zip(first + iou.argmax(axis=1), iou.max(axis=1), strict=True))
        else:
            rows += [(0, 0.0)] * len(image.detected)
        first += len(image.truth)
    order = np.argsort([-box["score"] for image in images for box in image.detected], kind="stable")
    nearest, overlap = np.reshape(rows, (-1, 2))[order].T
    return nearest.astype(int), overlap


def _eleven_point_ap(nearest: np.ndarray, matched: np.ndarray, ignored: np.ndarray) -> float:
    """An object's first match is a hit and its later ones are misses. Matches of an ignored object are neither."""
    matches = np.flatnonzero(matched)
    hits = np.zeros(len(nearest), dtype=bool)
    hits[matches[np.unique(nearest[matches], return_index=True)[1]]] = True
    found = hits[~(matched & ignored[nearest])].cumsum()
    recall = found / np.count_nonzero(~ignored)
    precision = found / np.arange(1, len(found) + 1)
    return 100 * float(np.mean([precision[recall >= level].max(initial=0) for level in RECALLS]))
