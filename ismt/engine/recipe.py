"""Choosing the detector, image size, batch and schedule for a run that names no config."""

import logging
import math
from collections.abc import Sequence

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils.comm import get_world_size

from ismt.config_files import set_key
from ismt.data.loader import Records
from ismt.data.splits import Splits
from ismt.engine.ranks import all_gather

logger = logging.getLogger(__name__)
# The small detector's least anchor. Three boxes in four should be at least this large in its input.
SMALLEST_BOX = 16
# A cautious guess at the device memory that training R50-FPN takes, in GiB: fixed, and for each image of a pass.
FIXED_GIB, GIB_PER_IMAGE = 2.0, 1.25


def base_recipe(gpu: bool) -> str:
    return "r50/ismt_plus.yaml" if gpu else "small/ismt_plus.yaml"


def fit_recipe(cfg: CfgNode, splits: Splits, device: torch.device, overrides: Sequence[str]) -> None:
    """Fit the base recipe's sizes. A setting that the user gave stays as it is."""

    def choose(key: str, value: object) -> None:
        if key not in overrides[::2]:
            set_key(cfg, key, value)

    processes = get_world_size()
    for key in ("SOLVER.IMS_PER_BATCH", "SOLVER.UNLABELED_IMS_PER_BATCH"):
        choose(key, processes * math.ceil(4 / processes))
    labeled, unlabeled = cfg.SOLVER.IMS_PER_BATCH, cfg.SOLVER.UNLABELED_IMS_PER_BATCH
    if device.type == "cuda":
        gib = min(all_gather(torch.cuda.mem_get_info(device)[0] / 2**30))
        choose("SOLVER.MICRO_BATCHES", micro_batches(labeled // processes, unlabeled // processes, gib))
    else:
        zoom = needed_zoom(splits.labeled, cfg.INPUT.MIN_SIZE_TEST)
        choose("INPUT.MIN_SIZE_TRAIN", [round(size * zoom) for size in cfg.INPUT.MIN_SIZE_TRAIN])
        for key in ("MAX_SIZE_TRAIN", "MIN_SIZE_TEST", "MAX_SIZE_TEST"):
            choose(f"INPUT.{key}", round(cfg.INPUT[key] * zoom))

    # About eight passes over all the images, but from a third of the recipe's budget up to what a day allows.
    most = 60000 if device.type == "cuda" else cfg.SOLVER.MAX_ITER
    steps = 8 * (len(splits.labeled) + len(splits.unlabeled)) // (labeled + unlabeled) * 3 // 2
    choose("SOLVER.MAX_ITER", int(np.clip(round(steps, -2), 1200, max(most, 1200))))
    choose("ISMT.BURN_IN_ITERS", cfg.SOLVER.MAX_ITER // 3)
    choose("TEST.EVAL_PERIOD", max(100, cfg.SOLVER.MAX_ITER // 6))
    choose("SOLVER.CHECKPOINT_PERIOD", min(1000, max(100, cfg.SOLVER.MAX_ITER // 12)))
    later = (labeled + unlabeled, 0) if cfg.ISMT.SUPERVISED_TWIN else (labeled, unlabeled)
    logger.info(
        "Chose %s on a ResNet-%d Faster R-CNN at %d px: %d steps of %d labeled images, then %d of %d labeled and "
        "%d unlabeled ones. KEY VALUE pairs change any of this; see config.yaml in the run's folder.",
        cfg.ISMT.NAME, cfg.MODEL.RESNETS.DEPTH, cfg.INPUT.MIN_SIZE_TEST, cfg.ISMT.BURN_IN_ITERS, labeled,
        cfg.SOLVER.MAX_ITER - cfg.ISMT.BURN_IN_ITERS, *later,
    )  # fmt: skip


def micro_batches(labeled: int, unlabeled: int, gib: float) -> int:
    """The fewest equal passes that fit in this much device memory, or else the most that there can be."""
    options = [n for n in range(1, labeled + 1) if labeled % n == unlabeled % n == 0] or [1]
    return next((n for n in options if FIXED_GIB + GIB_PER_IMAGE * (labeled + unlabeled) / n <= gib), options[-1])


def needed_zoom(labeled: Records, test_size: int) -> float:
    """How much to enlarge the recipe's images, in halves from 1 to 3, so that small objects can be seen."""
    sample = [labeled[i] for i in range(0, len(labeled), max(1, len(labeled) // 2000))]
    sizes = [
        math.sqrt((box["bbox"][2] - box["bbox"][0]) * (box["bbox"][3] - box["bbox"][1])) / min(r["height"], r["width"])
        for r in sample
        for box in r["annotations"]
    ]
    zoom = SMALLEST_BOX / (np.quantile(sizes, 0.25) * test_size) if sizes and test_size else 1
    return float(np.clip(round(zoom * 2) / 2, 1, 3))
