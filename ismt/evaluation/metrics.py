"""The figures that a test set's detections earn."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean

import numpy as np

from ismt.evaluation.boxes import boxes_by_class
from ismt.evaluation.coco import best_threshold, coco_ap
from ismt.evaluation.results import coco_results
from ismt.evaluation.voc import voc_ap

RESULTS_FILE = "coco_instances_results.json"
PER_CLASS = ("AP", "VOC07-11pt-AP50")


def evaluate(
    records: Sequence[dict],
    detections: Sequence[np.ndarray],
    classes: Sequence[str],
    category_ids: Sequence[int],
    *,
    voc: bool,
    output_dir: Path | None,
) -> dict[str, float]:
    """Score each record's (n, 6) detections: x0, y0, x1, y1 in the original image's pixels, score, class index.

    Gives COCO's AP, AP50, AP75, APs, APm, APl and "AP-<class>" in percent, and "score_threshold", the score with
    the best F1 at IoU 0.5. `voc` adds VOC2007's 11-point figures. A figure with no ground truth is left out.
    """
    if output_dir is not None:
        _write_results(records, detections, category_ids, output_dir)
    per_class, outcomes, num_objects = {}, [], 0
    for name, images in zip(classes, boxes_by_class(records, detections, len(classes)), strict=True):
        figures, class_outcomes = coco_ap(images)
        per_class[name] = figures | (voc_ap(images) if voc else {})
        outcomes.append(class_outcomes)
        num_objects += sum(not box["ignore"] for image in images for box in image.truth)
    metrics = _means(per_class.values())
    for key in PER_CLASS:
        metrics |= {f"{key}-{name}": figures[key] for name, figures in per_class.items() if key in figures}
    return metrics | {"score_threshold": best_threshold(np.concatenate(outcomes), num_objects)}


def _means(per_class: Iterable[dict[str, float]]) -> dict[str, float]:
    """Each figure's mean over the classes that have it."""
    values: dict[str, list[float]] = {}
    for figures in per_class:
        for key, value in figures.items():
            values.setdefault(key, []).append(value)
    return {key: fmean(column) for key, column in values.items()}


def _write_results(
    records: Sequence[dict], detections: Sequence[np.ndarray], category_ids: Sequence[int], output_dir: Path
) -> None:
    results = [
        result
        for record, rows in zip(records, detections, strict=True)
        for result in coco_results(rows, record["image_id"], category_ids)
    ]
    output_dir.mkdir(parents=True, exist_ok=True)
    (output_dir / RESULTS_FILE).write_text(json.dumps(results))
