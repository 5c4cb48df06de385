"""Evaluating the tested teacher on the test sets, over all ranks."""

import logging
from contextlib import closing
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils.comm import get_rank, get_world_size

from ismt.config_checks import require
from ismt.data.splits import TestSet
from ismt.deploy.inference import Detected, detect_batches, plan_batches
from ismt.engine.ranks import all_gather, on_main
from ismt.engine.stopping import StopRequest
from ismt.errors import Interrupted
from ismt.evaluation.metrics import evaluate
from ismt.modeling.meta_arch import InteractiveRCNN
from ismt.pseudo_labels.fusion import NO_LABELS

logger = logging.getLogger(__name__)


def check_tests(tests: list[TestSet]) -> None:
    for test in tests:
        boxes = (box for record in test.records for box in record["annotations"])
        require(
            any(not (box["iscrowd"] or box["difficult"]) for box in boxes),
            f"The test set {test.name} has no box to score by in its {len(test.records)} images; crowds and "
            "difficult objects do not count. Pass another as --test PATH.",
        )


def score(
    model: InteractiveRCNN, cfg: CfgNode, tests: list[TestSet], folder: Path, stop: StopRequest
) -> dict[str, Any]:
    """The first test set's metrics, with any further sets' under "other_sets"."""
    name, results = f"teacher 1 ({cfg.ISMT.HEADS[0]})", []
    for index, test in enumerate(tests):
        output = folder / "inference" / (f"set-{index + 1}" if index else "")
        inputs = test.records, detect_all(model, cfg, test, stop), cfg.MODEL.CLASS_NAMES, test.category_ids
        metrics = on_main(partial(evaluate, *inputs, voc=test.voc, output_dir=output))
        overall = [f"{key} {value:.2f}" for key, value in metrics.items() if "AP" in key and key[:3] != "AP-"]
        by_class = [f"{key[3:]} {value:.1f}" for key, value in metrics.items() if key[:3] == "AP-"]
        logger.info("%s on %s: %s", name, test.name, ", ".join(overall))
        logger.info("AP by class: %s", ", ".join(by_class))
        results.append(metrics)
    others = {test.name: metrics for test, metrics in zip(tests[1:], results[1:], strict=True)}
    return {**results[0], "model": name, **({"other_sets": others} if others else {})}


def detect_all(model: InteractiveRCNN, cfg: CfgNode, test: TestSet, stop: StopRequest) -> list[np.ndarray]:
    """Each record's detections. If any rank is asked to stop first, all raise Interrupted."""
    batches = plan_batches(test.records, cfg.TEST.IMS_PER_BATCH)[get_rank() :: get_world_size()]
    with closing(detect_batches(model, cfg, test.records, batches)) as results:
        own = [item for batch in takewhile(lambda _: not stop, results) for item in batch.items()]
    shares = dict(item for share in all_gather(own) for item in share)
    if len(shares) < len(test.records):
        raise Interrupted("Stopped before the evaluation was done.")
    found = [shares[position] for position in range(len(test.records))]
    for seen in found:
        if not isinstance(seen, Detected):
            logger.warning("Counting every object of a test image as missed: %s", seen)
    return [seen.per_teacher[0] if isinstance(seen, Detected) else NO_LABELS for seen in found]
