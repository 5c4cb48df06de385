"""Fitting a weights file to the model: ImageNet backbones, plain Faster R-CNNs, and ISMT's own checkpoints."""

import logging
import re
from typing import Any

import torch
from detectron2.checkpoint.c2_model_loading import convert_c2_detectron_names
from detectron2.config import CfgNode
from torch import Tensor

from ismt.config_files import stored_config
from ismt.errors import UserError
from ismt.modeling.meta_arch import InteractiveRCNN

logger = logging.getLogger(__name__)
Weights = dict[str, Tensor]

BACKBONE = "backbone.bottom_up."
TORCHVISION_TO_DETECTRON2 = (
    (r"^(conv1|bn1)\.", r"stem.\1."),
    *((rf"^layer{stage}\.", f"res{stage + 1}.") for stage in range(1, 5)),
    (r"\.bn(\d)\.", r".conv\1.norm."),
    (r"\.downsample\.0\.", ".shortcut."),
    (r"\.downsample\.1\.", ".shortcut.norm."),
)
# ImageNet classifiers, optimizer state, constants, and heads for other tasks.
UNUSED = re.compile(
    r"(^|\.)(fc|fc1000|linear)\.|momentum$|num_batches_tracked|cell_anchors|^pixel_|\.(mask|keypoint)_head\."
)


def load_weights(model: InteractiveRCNN, cfg: CfgNode, file: dict[str, Any], *, to_train: bool) -> list[str]:
    """Fill students and teachers alike, and name what stays random. Only a model that will be trained may have any."""
    own = {name: value for name, value in model.state_dict().items() if not name.startswith("teacher.")}
    weights = from_ismt(file, cfg, own) if "format_version" in file else from_stock(file["model"], cfg)
    weights = {name: value for name, value in weights.items() if not UNUSED.search(name)}
    backbone_only = all(name.startswith(BACKBONE) for name in weights)
    if backbone_only and weights and not to_train:
        raise UserError(f"{cfg.MODEL.WEIGHTS} is only a backbone. Give a trained model, such as RUN/model_final.pth.")
    missing = [name for name in own if not UNUSED.search(name) and name not in weights]
    required = [name for name in missing if not (to_train and may_stay_random(name, backbone_only))]
    if to_train:  # output layers for another number of classes start afresh
        for name in own:
            if ".box_predictor." in name and name in weights and weights[name].shape != own[name].shape:
                del weights[name]
                missing.append(name)
    check_fit(cfg.MODEL.WEIGHTS, weights, own, required)
    if missing and not backbone_only:
        parts = sorted({tuple(name.split(".")[1:3]) for name in missing})
        logger.info("Left random: %s.", ", ".join(f"{cfg.ISMT.HEADS[int(k)]}.{part}" for k, part in parts))
    model.load_state_dict(weights, strict=False)
    for name, teacher in model.teacher.items():
        teacher.load_state_dict(getattr(model, name).state_dict())
    return missing


def may_stay_random(name: str, backbone_only: bool) -> bool:
    return not name.startswith(BACKBONE) if backbone_only else name.startswith("roi_heads.")


def check_fit(source: str, weights: Weights, own: Weights, lacking: list[str]) -> None:
    problems = [
        f"{name} is {list(value.shape)} there and {list(own[name].shape)} here"
        for name, value in weights.items()
        if name in own and value.shape != own[name].shape
    ]
    problems += [f"the file lacks {name}" for name in lacking]
    problems += [f"the model has no {name}" for name in weights if name not in own]
    if problems:
        more = f", and {len(problems) - 1} more differences" if len(problems) > 1 else ""
        raise UserError(f"The weights {source} do not fit the configured model: {problems[0]}{more}.")


def tested_weights(checkpoint: dict[str, Any]) -> Weights:
    """A checkpoint's weights under the students' names, with the teacher's wherever it has its own."""
    students = {name: value for name, value in checkpoint["model"].items() if not name.startswith("teacher.")}
    return {name: checkpoint["model"].get(f"teacher.{name}", value) for name, value in students.items()}


def from_ismt(checkpoint: dict[str, Any], cfg: CfgNode, own: Weights) -> Weights:
    """Heads and classes are matched by name, so a run may have others than its starting model had."""
    theirs = stored_config(checkpoint["config"])
    saved = tested_weights(checkpoint)
    weights = {name: value for name, value in saved.items() if not name.startswith("roi_heads.")}
    free = list(theirs.ISMT.HEADS)
    for k, head in enumerate(cfg.ISMT.HEADS):
        if head in free:
            prefix = f"roi_heads.{free.index(head)}."
            free[free.index(head)] = None
            weights |= {f"roi_heads.{k}.{n.removeprefix(prefix)}": v for n, v in saved.items() if n.startswith(prefix)}
    for name, value in weights.items():
        if ".box_predictor." in name and value.shape[1:] == own[name].shape[1:]:
            weights[name] = rows_by_class(
                value, theirs.MODEL.CLASS_NAMES, own[name], cfg.MODEL.CLASS_NAMES, "cls_score" in name
            )
    return weights


def rows_by_class(saved: Tensor, saved_classes: list[str], fresh: Tensor, classes: list[str], scores: bool) -> Tensor:
    """An output layer's parameter with the saved rows of the classes that both have, and of the background."""
    result, rows = fresh.clone(), 1 if scores else 4
    for new, name in enumerate(classes):
        if name in saved_classes:
            result.narrow(0, new * rows, rows).copy_(saved.narrow(0, saved_classes.index(name) * rows, rows))
    if scores:
        result[-1] = saved[-1]
    return result


def from_stock(weights: Weights, cfg: CfgNode) -> Weights:
    weights = stock_names(weights)
    if "FCROIHeads" not in cfg.ISMT.HEADS:
        return {name: value for name, value in weights.items() if not name.startswith("roi_heads.")}
    head = f"roi_heads.{cfg.ISMT.HEADS.index('FCROIHeads')}."
    return {re.sub(r"^roi_heads\.", head, name): value for name, value in weights.items()}


def stock_names(weights: Weights) -> Weights:
    """Weights from torchvision, timm, Caffe2 or Detectron2, named as in a stock Faster R-CNN."""
    if "conv1_w" in weights:
        weights, _ = convert_c2_detectron_names({k: v for k, v in weights.items() if not k.endswith("_momentum")})
        for name, scale in [item for item in weights.items() if item[0].endswith(".norm.weight")]:
            # Caffe2 folds the statistics into the scale and bias.
            weights.setdefault(name.removesuffix("weight") + "running_mean", torch.zeros_like(scale))
            weights.setdefault(name.removesuffix("weight") + "running_var", torch.ones_like(scale) - 1e-5)
    elif "conv1.weight" in weights:
        for pattern, replacement in TORCHVISION_TO_DETECTRON2:
            weights = {re.sub(pattern, replacement, name): value for name, value in weights.items()}
    if "stem.conv1.weight" in weights:
        return {BACKBONE + name: value for name, value in weights.items()}
    return weights
