"""Evaluating the tested teacher on the test sets, over all ranks."""

import logging
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils.comm import get_rank, get_world_size

from ismt.data.splits import TestSet
from ismt.deploy.inference import Detected, detect_batches, plan_batches
from ismt.engine.ranks import all_gather, on_main
from ismt.evaluation.metrics import evaluate
from ismt.modeling.meta_arch import InteractiveRCNN
from ismt.pseudo_labels.fusion import NO_LABELS

logger = logging.getLogger(__name__)


def score(model: InteractiveRCNN, cfg: CfgNode, tests: list[TestSet], folder: Path) -> dict[str, Any]:
    """The first test set's metrics, with any further sets' under "other_sets"."""
    name = f"teacher 1 ({cfg.ISMT.HEADS[0]})"
    results = []
    for index, test in enumerate(tests):
        metrics = score_set(model, cfg, test, folder / "inference" / (f"set-{index + 1}" if index else ""))
        overall = ", ".join(
            f"{key} {value:.2f}" for key, value in metrics.items() if not key.startswith("AP-") and "AP" in key
        )
        logger.info("%s on %s: %s", name, test.name, overall)
        logger.info(
            "AP by class: %s",
            ", ".join(f"{key[3:]} {value:.1f}" for key, value in metrics.items() if key.startswith("AP-")),
        )
        results.append(metrics)
    others = {test.name: metrics for test, metrics in zip(tests[1:], results[1:], strict=True)}
    return {**results[0], "model": name, **({"other_sets": others} if others else {})}


def score_set(model: InteractiveRCNN, cfg: CfgNode, test: TestSet, folder: Path) -> dict[str, float]:
    batches = plan_batches(test.records, cfg.TEST.IMS_PER_BATCH)[get_rank() :: get_world_size()]
    with closing(detect_batches(model, cfg, test.records, batches)) as results:
        own = [item for batch in results for item in batch.items()]
    found = dict(item for share in all_gather(own) for item in share)
    detections = []
    for position in range(len(test.records)):
        seen = found[position]
        if not isinstance(seen, Detected):
            logger.warning("Counting every object of a test image as missed: %s", seen)
        detections.append(seen.per_teacher[0] if isinstance(seen, Detected) else NO_LABELS)
    return on_main(
        partial(
            evaluate,
            test.records,
            detections,
            cfg.MODEL.CLASS_NAMES,
            test.category_ids,
            voc=test.voc,
            output_dir=folder,
        )
    )
