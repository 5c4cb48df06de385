"""Which checkpoint a run resumes from, and what may have changed since it was saved."""

import logging
from typing import Any

from detectron2.config import CfgNode

from ismt.config_checks import learns_from_unlabeled
from ismt.config_files import flatten, stored_config
from ismt.errors import DamagedFile, UserError
from ismt.pseudo_labels.memory import Memory
from ismt.storage.checkpoint import load_checkpoint
from ismt.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)

# Settings that the saved weights or the optimizer's state depend on.
STRUCTURE = (
    "MODEL.BACKBONE.", "MODEL.RESNETS.", "MODEL.FPN.FUSE_TYPE", "MODEL.FPN.IN_FEATURES", "MODEL.FPN.NORM",
    "MODEL.FPN.OUT_CHANNELS", "MODEL.ANCHOR_GENERATOR.", "MODEL.ROI_BOX_HEAD.", "MODEL.RPN.IN_FEATURES",
    "MODEL.ROI_HEADS.IN_FEATURES", "MODEL.CLASS_NAMES", "MODEL.PIXEL_", "INPUT.FORMAT", "ISMT.HEADS",
    "SOLVER.OPTIMIZER",
)  # fmt: skip
# Settings that make a run what it is, once its burn-in is over.
METHOD = ("ISMT.BURN_IN_ITERS", "ISMT.SUPERVISED_TWIN", "ISMT.FUSION", "ISMT.CONSENSUS")


def latest_sound_step(folder: RunFolder) -> int | None:
    """The latest step whose checkpoint and memory snapshot both read whole; None in a folder with no model."""
    for step in folder.steps():
        try:
            checkpoint = load_checkpoint(folder.checkpoint(step))
            if "has_memory" not in checkpoint:
                raise UserError(f"{folder.checkpoint(step)} is not a checkpoint that ISMT can resume from.")
            if checkpoint["has_memory"]:
                Memory.open(folder.memory(step)).close()
        except DamagedFile as error:
            logger.warning("%s Trying the checkpoint before it.", error)
        else:
            return step
    if folder.models():
        raise UserError(
            f"{folder.path} holds a run, but no sound checkpoint to resume from. "
            "Start in another folder, with MODEL.WEIGHTS set to one of its models if you like."
        )
    return None


def changes(cfg: CfgNode, stored: str) -> dict[str, tuple[Any, Any]]:
    """The settings that differ from a stored config's, each as (then, now)."""
    now = dict(flatten(stored_config(cfg.dump())))
    return {key: (then, now[key]) for key, then in flatten(stored_config(stored)) if then != now[key]}


def check_resume(cfg: CfgNode, checkpoint: dict[str, Any], digests: dict[str, str]) -> None:
    """Refuse changes that the saved state cannot follow, and log the rest."""
    step, changed = checkpoint["step"], changes(cfg, checkpoint["config"])
    burn_ins = changed.get("ISMT.BURN_IN_ITERS", (cfg.ISMT.BURN_IN_ITERS,))
    fixed = (*STRUCTURE, "ISMT.EMA_WHOLE_MODEL", *(METHOD if step > min(burn_ins) or checkpoint["has_memory"] else ()))
    conflicts = [
        f"{key} was {then!r} and is now {now!r}" for key, (then, now) in changed.items() if key.startswith(fixed)
    ]
    for kind in ("labeled", "test"):
        if checkpoint["data_digest"][kind] != digests[kind]:
            conflicts.append(f"the {kind} images or their labels have changed")
    if step > cfg.SOLVER.MAX_ITER:
        conflicts.append(f"SOLVER.MAX_ITER is {cfg.SOLVER.MAX_ITER}, but {step} steps are done")
    if conflicts:
        raise UserError(
            f"Cannot resume {cfg.OUTPUT_DIR}: {'; '.join(conflicts)}. Undo that, or start a new run with "
            "MODEL.WEIGHTS set to this one's model."
        )
    for key, (then, now) in changed.items():
        logger.info("Resuming with %s %r; it was %r.", key, now, then)
    if learns_from_unlabeled(cfg) and checkpoint["data_digest"]["unlabeled"] != digests["unlabeled"]:
        logger.info("The unlabeled images have changed. Those that remain keep their pseudo labels.")
