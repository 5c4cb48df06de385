"""What weights expect but their shapes do not reveal: channel order, pixel scale, and where a block strides."""

import logging
import re
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from ismt.config_files import get_key, set_key, stored_config
from ismt.errors import UserError
from ismt.modeling.weights import BACKBONE, stock_names

logger = logging.getLogger(__name__)

KEYS = ("INPUT.FORMAT", "MODEL.PIXEL_MEAN", "MODEL.PIXEL_STD", "MODEL.RESNETS.STRIDE_IN_1X1")
CAFFE = ("BGR", [103.53, 116.28, 123.675], [1.0, 1.0, 1.0], True)
TORCHVISION = ("RGB", [123.675, 116.28, 103.53], [58.395, 57.12, 57.375], False)


def adopt_conventions(cfg: CfgNode, path: Path, file: dict[str, Any]) -> None:
    """Set the config to what the weights were trained with, or refuse them if that is in doubt."""
    values: Any
    if "format_version" in file:
        values = conventions_of(file["config"])
    elif "conv1.weight" in file["model"] or file.get("__author__") == "torchvision":
        values = TORCHVISION
    elif path.suffix == ".pkl":
        values = CAFFE
    elif beside := config_beside(path):
        values = conventions_of(beside)
    elif expects_raw_pixels(file) and cfg.MODEL.PIXEL_STD[0] != 1:
        settings = " ".join(f"{key} {str(value).replace(' ', '')}" for key, value in zip(KEYS, CAFFE, strict=True))
        raise UserError(
            f"{path} was trained on unscaled pixels, as Detectron2's own models are. Put the config.yaml of its "
            f"training beside it, or pass: {settings}"
        )
    else:
        return
    for key, value in zip(KEYS, values, strict=True):
        if get_key(cfg, key) != value:
            logger.info("Setting %s to %s, as the weights expect.", key, value)
            set_key(cfg, key, value)


def config_beside(weights: Path) -> str:
    """The config.yaml that a training left with its weights. One that leaves a convention unsaid is not that."""
    path = weights.with_name("config.yaml")
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    return text if all(re.search(rf"\b{key.rpartition('.')[2]}:", text) for key in KEYS) else ""


def conventions_of(config: str) -> list[Any]:
    theirs = stored_config(config)
    return [get_key(theirs, key) for key in KEYS]


def expects_raw_pixels(file: dict[str, Any]) -> bool:
    """The stem's gain is 0.2 or more in ResNets that take standardised pixels, so 58 times less for raw ones."""
    weights = stock_names(file["model"])
    names = [f"{BACKBONE}stem.conv1.{name}" for name in ("weight", "norm.weight", "norm.running_var")]
    if not all(name in weights for name in names):
        return False
    kernels, scale, variance = (weights[name].float() for name in names)
    return bool((kernels.flatten(1).norm(dim=1) * scale.abs() * (variance + 1e-5).rsqrt()).median() < 0.03)
