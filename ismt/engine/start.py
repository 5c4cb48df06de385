"""The model that a run starts with: its own latest checkpoint, another run's burn-in, or plain weights."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode

from ismt.engine.ranks import on_main
from ismt.engine.resuming import STRUCTURE, changes, check_resume, latest_sound_step
from ismt.errors import UserError
from ismt.modeling.conventions import adopt_conventions
from ismt.modeling.meta_arch import InteractiveRCNN
from ismt.modeling.weights import load_weights
from ismt.storage.run_folder import RunFolder
from ismt.storage.weight_files import locate_weights, read_weights

logger = logging.getLogger(__name__)


class Start(NamedTuple):
    """What a run takes over besides the weights."""

    step: int = 0
    solver: dict[str, Any] | None = None
    results: Mapping[str, Any] = {}
    has_memory: bool = False
    lengthened: bool = False
    new_pyramid: bool = False  # only the backbone has been trained


def starting_point(cfg: CfgNode, folder: RunFolder, digests: dict[str, str]) -> tuple[InteractiveRCNN, Start]:
    step = on_main(partial(latest_sound_step, folder))
    if step is None:
        return new_run(cfg, digests)
    checkpoint = starting_file(cfg, str(folder.checkpoint(step)))
    check_resume(cfg, checkpoint, digests)
    model = build_model(cfg)
    model.load_state_dict(checkpoint["model"])
    logger.info("Resuming from %s.", folder.checkpoint(step))
    lengthened = step < cfg.SOLVER.MAX_ITER and "SOLVER.MAX_ITER" in changes(cfg, checkpoint["config"])
    return model, Start(step, checkpoint["solver"], checkpoint["results"], checkpoint["has_memory"], lengthened)


def new_run(cfg: CfgNode, digests: dict[str, str]) -> tuple[InteractiveRCNN, Start]:
    """From step 0, unless MODEL.WEIGHTS is the end of the burn-in that this run would do."""
    if not cfg.MODEL.WEIGHTS:
        return build_model(cfg), Start()
    file = starting_file(cfg, cfg.MODEL.WEIGHTS)
    model = build_model(cfg)
    left_random = load_weights(model, cfg, file, to_train=True)
    if "format_version" not in file:
        return model, Start(new_pyramid=any(name.startswith("backbone.") for name in left_random))
    changed = changes(cfg, file["config"])
    same_task = file["data_digest"]["labeled"] == digests["labeled"] and "MODEL.CLASS_NAMES" not in changed
    same_step = file["step"] == cfg.ISMT.BURN_IN_ITERS <= cfg.SOLVER.MAX_ITER and "ISMT.BURN_IN_ITERS" not in changed
    if left_random or not (same_task and same_step):
        logger.info(
            "Starting at step 0 from %s. It is not a burn-in of %d steps with these labels and heads.",
            cfg.MODEL.WEIGHTS, cfg.ISMT.BURN_IN_ITERS,
        )  # fmt: skip
        return model, Start()
    logger.info("Going on from the burn-in in %s, at step %d.", cfg.MODEL.WEIGHTS, file["step"])
    if any(key.startswith(STRUCTURE) for key in changed):
        return model, Start(file["step"])
    model.load_state_dict(file["model"], strict=False)  # BatchNorm's counters too
    return model, Start(file["step"], file.get("solver"))


def starting_file(cfg: CfgNode, name: str) -> dict[str, Any]:
    """The contents of a weights file, with the config set to its conventions."""
    on_main(partial(locate_weights, name))  # one download, not one for each process
    path = locate_weights(name)
    file = read_weights(path)
    adopt_conventions(cfg, path, file)
    return file


def build_model(cfg: CfgNode) -> InteractiveRCNN:
    torch.manual_seed(cfg.SEED)
    try:
        return InteractiveRCNN(cfg)
    except (AssertionError, KeyError, ValueError) as error:  # how Detectron2 refuses settings
        raise UserError(f"The MODEL settings do not make a detector: {error!r}") from error


def set_classes(cfg: CfgNode, classes: list[str], category_ids: list[int]) -> None:
    cfg.MODEL.CLASS_NAMES, cfg.MODEL.CATEGORY_IDS = classes, category_ids
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(classes)
