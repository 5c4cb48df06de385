"""Detections in COCO's results format."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def coco_results(detections: np.ndarray, image_id: int | str, category_ids: Sequence[int]) -> list[dict[str, Any]]:
    """One image's (n, 6) rows of x0, y0, x1, y1, score and class index, as builtins with the user's own ids."""
    boxes = detections[:, :4].astype(np.float64)
    boxes[:, 2:] -= boxes[:, :2]
    return [
        {"image_id": image_id, "category_id": category_ids[int(label)], "bbox": box, "score": score}
        for box, (score, label) in zip(boxes.round(3).tolist(), detections[:, 4:].tolist(), strict=True)
    ]
