"""A dry run of the costliest step, so that a lack of memory shows now and not when the burn-in ends."""

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils.comm import get_world_size

from ismt.config_checks import learns_from_unlabeled
from ismt.data.views import TEACHER_VIEWS
from ismt.engine.ranks import all_gather
from ismt.errors import UserError
from ismt.modeling.meta_arch import InteractiveRCNN, Lesson


def rehearse(cfg: CfgNode, model: InteractiveRCNN) -> None:
    """Run teachers and students on a full batch of the largest images. The model is left as it was."""
    processes, passes, heads = get_world_size(), cfg.SOLVER.MICRO_BATCHES, len(cfg.ISMT.HEADS)
    unlabeled = cfg.SOLVER.UNLABELED_IMS_PER_BATCH // processes if cfg.ISMT.BURN_IN_ITERS < cfg.SOLVER.MAX_ITER else 0
    large = image(max(cfg.INPUT.MIN_SIZE_TRAIN), cfg.INPUT.MAX_SIZE_TRAIN)
    boxes = np.tile(np.array([0, 0, 16, 16, 0], np.float32), (20, 1))
    lessons = [Lesson(large, boxes)] * (cfg.SOLVER.IMS_PER_BATCH // processes // passes)
    lessons += [Lesson(large, boxes, [boxes] * heads if learns_from_unlabeled(cfg) else ())] * (unlabeled // passes)
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    fits = True
    try:
        # As much as gradients and the optimizer's moments will take.
        reserve = [torch.empty(3, p.numel(), device=p.device) for p in model.parameters() if p.requires_grad]
        zoom = max(zoom for _, zoom in TEACHER_VIEWS) if cfg.INPUT.VARY_TEACHER_VIEW else 1
        plain = image(round(zoom * (cfg.INPUT.MIN_SIZE_TEST or 800)), round(zoom * cfg.INPUT.MAX_SIZE_TEST))
        model.label([plain] * model.images_per_pass(plain))
        model.train()(lessons).sum().backward()
        del reserve
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        fits = False
    if not all(all_gather(fits)):
        raise UserError(
            f"A step of {len(lessons)} images a pass does not fit in the memory of {model.device}. "
            "Raise SOLVER.MICRO_BATCHES, which keeps the batch, or lower TEST.IMS_PER_BATCH or the image size."
        )
    model.zero_grad()
    for buffer, saved in buffers:
        buffer.copy_(saved)


def image(short_side: int, max_side: int) -> torch.Tensor:
    """As large as an image of up to 2:1 gets."""
    return torch.zeros(3, min(short_side, max_side), min(2 * short_side, max_side), dtype=torch.uint8)
