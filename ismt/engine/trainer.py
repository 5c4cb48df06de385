"""The training step of the paper's section 3.5."""

import gc
import logging
import math
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.engine import TrainerBase
from detectron2.utils.comm import get_rank, get_world_size
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ismt.config_checks import stage_ends
from ismt.data.loader import Batch
from ismt.engine.labelling import PseudoLabeler
from ismt.engine.ranks import all_gather, copy_from_main
from ismt.engine.solver import Solver
from ismt.engine.stopping import StopRequest
from ismt.errors import UserError
from ismt.modeling.ema import burn_in_decay, live_statistics
from ismt.modeling.lanes import can_halve, in_halves
from ismt.modeling.losses import total_loss
from ismt.modeling.meta_arch import LOSS_NAMES, InteractiveRCNN, Lesson

logger = logging.getLogger(__name__)
MAX_SKIPPED_STEPS = 10
# Stands in when a process can read no image of a pass, which it must still take part in.
BLANK = Lesson(torch.zeros(3, 64, 64, dtype=torch.uint8), np.zeros((0, 5), np.float32))


class Outcome(NamedTuple):
    """What one process tells the others of its step."""

    losses: np.ndarray  # (2, 4): the terms of L_l and of L_u
    gradient_norm: float
    labeled_images: int
    problems: list[str]
    stop: bool


class Trainer(TrainerBase):
    batches: Iterator[Batch]

    def __init__(self, cfg: CfgNode, model: InteractiveRCNN, labeler: PseudoLabeler | None, stop: StopRequest) -> None:
        super().__init__()
        self.cfg, self.model, self.labeler, self.stop = cfg, model.train(), labeler, stop
        self.solver = Solver(cfg, model)
        self.students: nn.Module = model
        if get_world_size() > 1:
            # Looking for unused parameters also fixes the order of DDP's sums. An exact resume on CPUs needs that
            # once a sum has more than two terms.
            fixed = model.device.type == "cpu" and get_world_size() > 2
            # About 1×1 kernels, whose two layouts are the same bytes.
            warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
            self.students = DistributedDataParallel(model, broadcast_buffers=False, find_unused_parameters=fixed)
        self.skipped_in_a_row = 0
        self.stopping = False
        self.scalars: dict[str, float] = {}
        self.unreadable: set[str] = set()
        self._statistics = live_statistics(model)
        # Two lanes add to the gradients in either order. That repeats exactly only if nothing else adds to them.
        self._in_halves = get_world_size() == cfg.SOLVER.MICRO_BATCHES == 1 and not self._statistics
        self._terms = torch.ones(2, len(LOSS_NAMES), device=model.device)
        if not cfg.ISMT.REGRESS_PSEUDO_BOXES:
            self._terms[1, [LOSS_NAMES.index("rpn_loc"), LOSS_NAMES.index("box_reg")]] = 0

    def close(self) -> None:
        """Let go of DDP. Freed after the process group, it would join gloo's threads under the GIL, and can hang."""
        if self.students is not self.model:
            self.students = self.model
            gc.collect()

    def run_step(self) -> None:
        started = time.perf_counter()
        batch = next(self.batches)
        self.scalars = {"data_time": time.perf_counter() - started}
        torch.manual_seed(np.random.SeedSequence([self.cfg.SEED, self.iter, get_rank()]).generate_state(1)[0])
        statistics = [buffer.clone() for buffer in self._statistics]

        labeled = [sample and Lesson(sample.view.tensor, sample.targets) for sample in batch.labeled]
        unlabeled = self.labeler.lessons(batch.unlabeled) if self.labeler and batch.unlabeled else []
        losses = self.learn(labeled, unlabeled)

        *terms, norm = torch.cat([losses.flatten(), self.solver.gradient_norm()[None]]).tolist()
        outcome = Outcome(np.reshape(terms, (2, -1)), norm, sum(map(bool, labeled)), batch.problems, bool(self.stop))
        if sound := self._judge(all_gather(outcome), bool(unlabeled)):
            self.solver.step(self.iter, norm)
            copy_from_main(self._statistics)  # which are the ones that a checkpoint holds
            decay, burning_in = self.cfg.ISMT.EMA_DECAY, self.iter < self.cfg.ISMT.BURN_IN_ITERS
            self.model.move_teachers(burn_in_decay(decay, self.iter) if burning_in else decay)
        elif statistics:
            torch._foreach_copy_(self._statistics, statistics)
        self.solver.clear()
        if self.labeler:
            self.labeler.settle(keep=sound)
        self.scalars["time"] = time.perf_counter() - started

    def learn(self, labeled: Sequence[Lesson | None], unlabeled: Sequence[Lesson | None]) -> Tensor:
        """Accumulate the gradient of Equation 5 over the micro-batches. Returns the terms of L_l and L_u."""
        passes = self.cfg.SOLVER.MICRO_BATCHES
        losses = torch.zeros_like(self._terms)
        for index in range(passes):
            true, pseudo = ([lesson for lesson in part[index::passes] if lesson] for part in (labeled, unlabeled))
            shares = [(1 / len(labeled), 0.0) for _ in true] + [(0.0, 1 / len(unlabeled)) for _ in pseudo]
            lessons = true + pseudo or [BLANK]
            study = partial(self._study, lessons, shares or [(0.0, 0.0)])
            if self._in_halves and can_halve(self.model.device, len(lessons)):
                losses += sum(in_halves(study, [lesson.image for lesson in lessons], self.model.parameters()))
            else:
                with self._unshared() if index < passes - 1 else nullcontext():
                    losses += study(range(len(lessons)))
        return losses

    def _study(self, lessons: list[Lesson], shares: list[tuple[float, float]], chosen: Sequence[int]) -> Tensor:
        """One pass, forward and backward. `shares` holds each lesson's weight in L_l and in L_u."""
        weights = torch.tensor([shares[i] for i in chosen]).to(self.model.device, non_blocking=True)
        terms = (weights[:, :, None] * self.students([lessons[i] for i in chosen])[:, None]).sum(0) * self._terms
        self.solver.backward(total_loss(terms[0], terms[1], self.cfg.ISMT.UNLABELED_WEIGHT))
        return terms.detach()

    def _unshared(self) -> AbstractContextManager[None]:
        """Gradients made inside stay with this process until a later pass."""
        return self.students.no_sync() if isinstance(self.students, DistributedDataParallel) else nullcontext()

    def _judge(self, outcomes: list[Outcome], semi_supervised: bool) -> bool:
        """Whether to take the step. Every process reaches the same verdict."""
        self.stopping = any(outcome.stop for outcome in outcomes)
        for problem in sorted({problem for outcome in outcomes for problem in outcome.problems} - self.unreadable):
            self.unreadable.add(problem)
            logger.warning("Skipping an image (%d so far): %s", len(self.unreadable), problem)
        losses = np.mean([outcome.losses for outcome in outcomes], axis=0)
        if not any(outcome.labeled_images for outcome in outcomes):
            return self._skip("no labeled image could be read", "Check that the data is still in place")
        if not (np.isfinite(losses).all() and all(math.isfinite(outcome.gradient_norm) for outcome in outcomes)):
            return self._skip("the loss or its gradient was not finite", "Lower SOLVER.BASE_LR")
        self.skipped_in_a_row = 0
        self.scalars["total_loss"] = float(total_loss(losses[0], losses[1], self.cfg.ISMT.UNLABELED_WEIGHT))
        for kind, terms in zip(("labeled", "unlabeled")[: 1 + semi_supervised], losses, strict=False):
            self.scalars |= {f"loss_{kind}/{name}": term for name, term in zip(LOSS_NAMES, terms, strict=True)}
        return True

    def _skip(self, cause: str, remedy: str) -> bool:
        self.skipped_in_a_row += 1
        logger.warning("Skipped step %d: %s.", self.iter, cause)
        # The next save must not pass off a lost model as a stage's result.
        last = self.iter + 1 in stage_ends(self.cfg).values()
        if self.skipped_in_a_row >= (2 if last else MAX_SKIPPED_STEPS):
            raise UserError(
                f"Stopped at step {self.iter}: {cause}, {self.skipped_in_a_row} times in a row. "
                f"{remedy}, then use --resume to go on from the last good checkpoint."
            )
        return False
