"""Refusing bad settings before any work."""

from detectron2.config import CfgNode

from ismt.config import default_config
from ismt.config_files import get_key
from ismt.errors import UserError

INFINITY = float("inf")
COLORS = ("none", "jitter", "strong", "half_strong")
CHOICES = {
    "MODEL.PRECISION": ("auto", "fp32", "bf16", "fp16"),
    "MODEL.RESNETS.NORM": ("FrozenBN", "BN", "GN"),
    "MODEL.RESNETS.DEPTH": (18, 34, 50, 101, 152),
    "MODEL.FPN.NORM": ("", "FrozenBN", "BN", "GN"),
    "MODEL.ROI_BOX_HEAD.NORM": ("", "FrozenBN", "BN", "GN"),
    # ISMT.HEADS chooses the heads. These are the values that Detectron2's defaults and a plain Faster R-CNN have.
    "MODEL.ROI_HEADS.NAME": ("Res5ROIHeads", "StandardROIHeads"),
    "MODEL.ROI_BOX_HEAD.NAME": ("", "FastRCNNConvFCHead"),
    "INPUT.FORMAT": ("RGB", "BGR"),
    "INPUT.RANDOM_FLIP": ("horizontal", "vertical", "none"),
    "INPUT.MIN_SIZE_TRAIN_SAMPLING": ("choice", "range"),
    "INPUT.LABELED_COLOR": COLORS,
    "INPUT.UNLABELED_COLOR": COLORS,
    "SOLVER.OPTIMIZER": ("SGD", "AdamW", "SOAP"),
    "SOLVER.LR_SCHEDULER_NAME": ("WarmupMultiStepLR", "WarmupCosineLR"),
    "ISMT.FUSION": ("nms", "average", "latest", "fixed"),
}
RANGES = {
    (0, 1): (
        "ISMT.SCORE_THRESHOLD", "ISMT.EMA_DECAY", "ISMT.FUSION_IOU", "INPUT.MIXUP", "SOLVER.DECAY_SHARE",
        "ISMT.EMPTY_BELOW", "MODEL.ROI_HEADS.SCORE_THRESH_TEST",
    ),
    (0, 0.9): ("ISMT.DROPBLOCK_RATE",),
    (-1, 2**32 - 1): ("SEED",),
    (0, INFINITY): (
        "ISMT.BURN_IN_ITERS", "ISMT.UNLABELED_WEIGHT", "ISMT.BOX_RATE", "ISMT.FOCAL_GAMMA",
        "SOLVER.BASE_LR", "SOLVER.WEIGHT_DECAY", "SOLVER.WARMUP_ITERS", "SOLVER.CHECKPOINT_PERIOD",
        "SOLVER.BACKBONE_LR_FACTOR", "TEST.EVAL_PERIOD", "INPUT.MIN_SIZE_TEST",
    ),
    (1, INFINITY): (
        "SOLVER.MAX_ITER", "SOLVER.IMS_PER_BATCH", "SOLVER.UNLABELED_IMS_PER_BATCH", "SOLVER.MICRO_BATCHES",
        "SOLVER.CHECKPOINTS_KEPT", "TEST.IMS_PER_BATCH", "ISMT.DROPBLOCK_SIZE", "INPUT.MAX_SIZE_TRAIN",
        "INPUT.MAX_SIZE_TEST",
    ),
}  # fmt: skip
# Stock settings that this trainer does not act on. Changing one is an error, so that it is not silently ignored.
FIXED = (
    "MODEL.META_ARCHITECTURE", "MODEL.PROPOSAL_GENERATOR.NAME", "MODEL.MASK_ON", "MODEL.KEYPOINT_ON",
    "MODEL.LOAD_PROPOSALS", "MODEL.RPN.HEAD_NAME", "MODEL.RPN.CONV_DIMS", "MODEL.RPN.BOUNDARY_THRESH",
    "MODEL.RPN.IOU_LABELS", "MODEL.RPN.BBOX_REG_LOSS_TYPE", "MODEL.ROI_HEADS.IOU_LABELS",
    "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE", "MODEL.ROI_BOX_HEAD.POOLER_TYPE",
    "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG", "MODEL.ROI_BOX_HEAD.TRAIN_ON_PRED_BOXES", "DATALOADER.SAMPLER_TRAIN",
    "SOLVER.REFERENCE_WORLD_SIZE", "SOLVER.WARMUP_METHOD", "SOLVER.CLIP_GRADIENTS.CLIP_TYPE",
    "SOLVER.CLIP_GRADIENTS.NORM_TYPE", "TEST.AUG.ENABLED", "TEST.PRECISE_BN.ENABLED", "VIS_PERIOD",
    "TEST.EXPECTED_RESULTS",
)  # fmt: skip


def check_values(cfg: CfgNode) -> None:
    for key, choices in CHOICES.items():
        require(get_key(cfg, key) in choices, f"{key} is {get_key(cfg, key)!r}, but must be one of {choices}.")
    for (low, high), keys in RANGES.items():
        for key in keys:
            bounds = f"at least {low}" if high == INFINITY else f"from {low} to {high}"
            require(low <= get_key(cfg, key) <= high, f"{key} is {get_key(cfg, key)}, but must be {bounds}.")
    defaults = default_config()
    for key in FIXED:
        require(get_key(cfg, key) == get_key(defaults, key), f"ISMT supports only {key} {get_key(defaults, key)!r}.")
    jitter, sizes = cfg.INPUT.SCALE_JITTER, cfg.INPUT.MIN_SIZE_TRAIN
    require(len(jitter) == 2 and positive(jitter) and jitter[0] <= jitter[1], "INPUT.SCALE_JITTER takes (low, high).")
    require(positive(sizes), "INPUT.MIN_SIZE_TRAIN takes one or more sizes in pixels.")
    for key in ("DATASETS.TRAIN", "DATASETS.UNLABELED", "DATASETS.TEST", "ISMT.HEADS"):
        names = get_key(cfg, key)
        require(all(isinstance(name, str) for name in names), f"{key} takes names or paths in quotes, not {names}.")
    require(not cfg.SOLVER.STEPS or positive(cfg.SOLVER.STEPS), "SOLVER.STEPS takes numbers of steps.")
    require(bool(cfg.ISMT.HEADS), "ISMT.HEADS must name at least one ROI head.")
    require(
        cfg.ISMT.DROPBLOCK_SIZE <= cfg.MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION,
        "ISMT.DROPBLOCK_SIZE is larger than MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION.",
    )


def check_training(cfg: CfgNode, processes: int) -> None:
    require(
        cfg.ISMT.BURN_IN_ITERS <= cfg.SOLVER.MAX_ITER or cfg.ISMT.SUPERVISED_TWIN,
        f"ISMT.BURN_IN_ITERS ({cfg.ISMT.BURN_IN_ITERS}) is more than SOLVER.MAX_ITER ({cfg.SOLVER.MAX_ITER}), "
        "which counts the burn-in too.",
    )
    later_stage = cfg.ISMT.BURN_IN_ITERS < cfg.SOLVER.MAX_ITER
    for key in ("SOLVER.IMS_PER_BATCH", "SOLVER.UNLABELED_IMS_PER_BATCH")[: 1 + later_stage]:
        require(
            get_key(cfg, key) % (processes * cfg.SOLVER.MICRO_BATCHES) == 0,
            f"{key} ({get_key(cfg, key)}) does not divide among {processes} processes"
            + (f" of {cfg.SOLVER.MICRO_BATCHES} micro-batches." if cfg.SOLVER.MICRO_BATCHES > 1 else "."),
        )


def stage_ends(cfg: CfgNode) -> dict[str, int]:
    """The steps done when each stage is over. Only a supervised run may end before its burn-in would."""
    return {"burn_in": min(cfg.ISMT.BURN_IN_ITERS, cfg.SOLVER.MAX_ITER), "final": cfg.SOLVER.MAX_ITER}


def learns_from_unlabeled(cfg: CfgNode) -> bool:
    return not cfg.ISMT.SUPERVISED_TWIN and cfg.ISMT.BURN_IN_ITERS < cfg.SOLVER.MAX_ITER


def positive(values: tuple[float, ...]) -> bool:
    return bool(values) and all(isinstance(value, int | float) and value > 0 for value in values)


def require(condition: bool, message: str) -> None:
    if not condition:
        raise UserError(message)
