"""The tested teacher as a plain Faster R-CNN, which Detectron2 builds without this package."""

from typing import Any

import yaml
from detectron2.config import CfgNode, get_cfg
from detectron2.modeling import GeneralizedRCNN

from ismt.config_files import flatten, set_key
from ismt.deploy.trained import TrainedModel
from ismt.errors import UserError
from ismt.modeling import conventions
from ismt.modeling.weights import tested_weights

STOCK_PARTS = {
    "MODEL.META_ARCHITECTURE": "GeneralizedRCNN",
    "MODEL.PROPOSAL_GENERATOR.NAME": "RPN",
    "MODEL.ROI_HEADS.NAME": "StandardROIHeads",
    "MODEL.ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead",
    "MODEL.DEVICE": "cpu",
}


def stock_settings(trained: TrainedModel) -> dict[str, Any]:
    """The settings that differ from Detectron2's defaults. All versions of it know these, unlike a full config's."""
    if (head := trained.cfg.ISMT.HEADS[0]) != "FCROIHeads":
        raise UserError(
            f"{trained.path} cannot be exported: its tested head is {head}, which Detectron2 does not have. "
            "Train with FCROIHeads first in ISMT.HEADS."
        )
    ours, stock = (dict(flatten(yaml.safe_load(cfg.dump()))) for cfg in (trained.cfg, get_cfg()))
    keys = [key for key in stock if key.startswith(("MODEL.", "INPUT.", "TEST.DETECTIONS_PER_IMAGE"))]
    settings = {key: ours[key] for key in keys if ours[key] != stock[key] or key in conventions.KEYS}
    return settings | STOCK_PARTS | {"VERSION": 2}


def stock_model(trained: TrainedModel) -> GeneralizedRCNN:
    cfg = get_cfg()
    for key, value in stock_settings(trained).items():
        set_key(cfg, key, value)
    model = GeneralizedRCNN(cfg)
    weights = {
        name.replace("roi_heads.0.", "roi_heads."): value
        for name, value in tested_weights(trained.checkpoint).items()
        if name.startswith("roi_heads.0.") or not name.startswith("roi_heads.")
    }
    model.load_state_dict(weights)
    return model.eval()


def as_yaml(settings: dict[str, Any]) -> str:
    cfg = CfgNode()
    for key, value in settings.items():
        *parents, name = key.split(".")
        node = cfg
        for parent in parents:
            node = node.setdefault(parent, CfgNode())
        node[name] = value
    return cfg.dump()
