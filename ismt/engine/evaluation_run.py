"""`--eval-only`: scoring saved weights without changing any file of their run."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode

from ismt.config_checks import require
from ismt.config_files import flatten, set_key, stored_config
from ismt.data.splits import TestSet, load_splits, load_tests
from ismt.engine.process import log_to
from ismt.engine.ranks import on_main
from ismt.engine.resuming import STRUCTURE
from ismt.engine.scoring import check_tests, score
from ismt.engine.settings import NO_MODEL
from ismt.engine.start import build_model, set_classes, starting_file
from ismt.engine.stopping import StopRequest
from ismt.modeling.weights import load_weights, stock_names
from ismt.storage.files import write_json, write_text
from ismt.storage.run_folder import RunFolder, new_folder

logger = logging.getLogger(__name__)


def evaluate_weights(cfg: CfgNode, device: torch.device, stop: StopRequest) -> None:
    file = starting_file(cfg, cfg.MODEL.WEIGHTS)
    detects = any(name.startswith("roi_heads.") for name in stock_names(file["model"]))
    require(detects, f"{cfg.MODEL.WEIGHTS} holds no ROI head. {NO_MODEL}")
    tests = fit_to_model(cfg, file)
    require(bool(tests), "--eval-only needs a test set. Pass --test PATH, or set DATASETS.TEST.")
    check_tests(tests)
    model = build_model(cfg)
    load_weights(model, cfg, file, to_train=False)

    folder = on_main(partial(unused_folder, Path(cfg.OUTPUT_DIR)))
    log_to(folder)
    metrics = score(model.to(device).eval(), cfg, tests, folder, stop) | {"weights": cfg.MODEL.WEIGHTS}
    on_main(partial(write_text, folder / "config.yaml", cfg.dump()))
    on_main(partial(write_json, folder / "results.json", {"final": metrics | {"iteration": file.get("step", 0)}}))
    logger.info("The results are in %s.", folder)


def fit_to_model(cfg: CfgNode, file: dict[str, Any]) -> list[TestSet]:
    """Give the config the file's structure and classes, and read the test sets for those."""
    if "format_version" not in file:  # a plain Faster R-CNN, whose classes are those of the labeled set
        splits = load_splits(cfg)
        set_classes(cfg, splits.classes, splits.category_ids)
        cfg.ISMT.HEADS = ["FCROIHeads"]
        return splits.tests
    theirs = stored_config(file["config"])
    for key, value in flatten(theirs):
        if key.startswith(STRUCTURE):
            set_key(cfg, key, value)
    set_classes(cfg, theirs.MODEL.CLASS_NAMES, theirs.MODEL.CATEGORY_IDS)
    return load_tests(cfg, cfg.MODEL.CLASS_NAMES, cfg.MODEL.CATEGORY_IDS)


def unused_folder(output: Path) -> Path:
    """The output folder or, if a run or an evaluation has used it, a new one inside."""
    traces = (".lock", "config.yaml", "results.json", "log.txt", "inference")
    if RunFolder(output).holds_run() or any((output / name).exists() for name in traces):
        return new_folder(output / "eval", 1)
    output.mkdir(parents=True, exist_ok=True)
    return output
