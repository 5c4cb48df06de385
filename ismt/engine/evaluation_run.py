"""`--eval-only`: scoring saved weights without changing any file of their run."""

import logging
from functools import partial
from pathlib import Path

import torch
from detectron2.config import CfgNode

from ismt.config_files import flatten, set_key, stored_config
from ismt.data.splits import load_splits, load_tests
from ismt.engine.process import start_logging
from ismt.engine.ranks import on_main
from ismt.engine.resuming import STRUCTURE
from ismt.engine.run import set_classes, starting_file
from ismt.engine.scoring import score
from ismt.errors import UserError
from ismt.modeling.meta_arch import InteractiveRCNN
from ismt.modeling.weights import load_weights
from ismt.storage.files import write_json, write_text
from ismt.storage.run_folder import new_folder

logger = logging.getLogger(__name__)


def evaluate_weights(cfg: CfgNode, device: torch.device) -> None:
    if not cfg.MODEL.WEIGHTS or cfg.MODEL.WEIGHTS.startswith("hf://timm/"):
        raise UserError("--eval-only needs a trained model. Add: MODEL.WEIGHTS RUN/model_final.pth")
    file = starting_file(cfg, cfg.MODEL.WEIGHTS)
    if "format_version" in file:
        theirs = stored_config(file["config"])
        for key, value in flatten(theirs):
            if key.startswith(STRUCTURE):
                set_key(cfg, key, value)
        set_classes(cfg, theirs.MODEL.CLASS_NAMES, theirs.MODEL.CATEGORY_IDS)
        tests = load_tests(cfg, cfg.MODEL.CLASS_NAMES, cfg.MODEL.CATEGORY_IDS)
    else:  # a plain Faster R-CNN, whose classes are those of the labeled set
        splits = load_splits(cfg)
        set_classes(cfg, splits.classes, splits.category_ids)
        cfg.ISMT.HEADS, tests = ["FCROIHeads"], splits.tests
    if not tests:
        raise UserError("--eval-only needs a test set. Pass --test PATH, or set DATASETS.TEST.")
    model = InteractiveRCNN(cfg)
    load_weights(model, cfg, file, to_train=False)

    folder = on_main(partial(unused_folder, Path(cfg.OUTPUT_DIR)))
    start_logging(folder)
    metrics = score(model.to(device).eval(), cfg, tests, folder)
    on_main(partial(write_text, folder / "config.yaml", cfg.dump()))
    on_main(partial(write_json, folder / "results.json", {"final": metrics | {"weights": cfg.MODEL.WEIGHTS}}))
    logger.info("The results are in %s.", folder)


def unused_folder(output: Path) -> Path:
    """The output folder or, if a run or an evaluation has used it, a new one inside."""
    if any((output / name).exists() for name in (".lock", "config.yaml", "results.json", "log.txt", "inference")):
        return new_folder(output / "eval", 1)
    output.mkdir(parents=True, exist_ok=True)
    return output
