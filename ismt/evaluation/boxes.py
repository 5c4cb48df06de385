"""True and detected boxes, grouped as both benchmarks match them: by class, then by image."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ismt.evaluation.results import coco_results

Box = dict[str, Any]  # A COCO annotation or result, whose "bbox" is x, y, width, height.


@dataclass
class ImageBoxes:
    """The boxes of one class in one image."""

    truth: list[Box] = field(default_factory=list)
    detected: list[Box] = field(default_factory=list)


def boxes_by_class(
    records: Sequence[dict], detections: Sequence[np.ndarray], num_classes: int
) -> list[list[ImageBoxes]]:
    """For each class, the images that have a true or a detected box of it."""
    # pycocotools breaks ties between scores by image id, so the same order gives the same AP.
    pairs = sorted(
        zip(records, detections, strict=True),
        key=lambda pair: (isinstance(pair[0]["image_id"], str), pair[0]["image_id"]),
    )
    classes: list[dict[int, ImageBoxes]] = [defaultdict(ImageBoxes) for _ in range(num_classes)]
    for image, (record, rows) in enumerate(pairs):
        for annotation in record["annotations"]:
            classes[annotation["category_id"]][image].truth.append(_true_box(annotation))
        for box in coco_results(rows, image, range(num_classes)):
            classes[box["category_id"]][image].detected.append(box)
    return [list(images.values()) for images in classes]


def _true_box(annotation: dict) -> Box:
    x0, y0, x1, y1 = annotation["bbox"]
    return {
        "bbox": [x0, y0, x1 - x0, y1 - y0],
        "area": annotation["area"],
        "iscrowd": annotation["iscrowd"],
        "ignore": bool(annotation["iscrowd"] or annotation["difficult"]),
    }
