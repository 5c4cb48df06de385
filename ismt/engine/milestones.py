"""The hook that evaluates, saves, and fills the memory between the stages."""

import logging
import time
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import HookBase

from ismt.data.splits import TestSet
from ismt.engine.ranks import all_gather, on_main
from ismt.engine.scoring import score
from ismt.errors import Interrupted, UserError
from ismt.storage.checkpoint import save_checkpoint
from ismt.storage.files import replacing, write_json
from ismt.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)
SECONDS_BETWEEN_FILL_SAVES = 60


class Keeper:
    """Writes a trainer's state. `step` is the number of steps done. Every rank calls these methods together."""

    def __init__(self, trainer: Any, folder: RunFolder, digests: dict[str, str], results: dict[str, Any]) -> None:
        self._trainer, self.folder, self.digests, self.results = trainer, folder, digests, results

    def save_checkpoint(self, step: int) -> None:
        """The snapshot goes first, so that no checkpoint is ever without its own."""
        has_memory = self._trainer.labeler is not None and step >= self._trainer.cfg.ISMT.BURN_IN_ITERS
        if has_memory:
            self.save_memory(step)
        self.save_model(self.folder.checkpoint(step), step, solver=True, has_memory=has_memory)
        on_main(partial(self.folder.prune, step, self._trainer.cfg.SOLVER.CHECKPOINTS_KEPT))

    def save_memory(self, step: int) -> None:
        def write() -> None:
            with replacing(self.folder.memory(step)) as temporary:
                self._trainer.labeler.curator.save(temporary)

        on_main(write)

    def save_model(self, path: Path, step: int, *, solver: bool = False, has_memory: bool = False) -> None:
        def write() -> None:
            weights = {name: value.cpu() for name, value in self._trainer.model.state_dict().items()}
            if not all(value.isfinite().all() for value in weights.values()):
                raise UserError(
                    f"The weights are no longer finite at step {step}. Lower SOLVER.BASE_LR, then use --resume."
                )
            state = {"model": weights, "config": self._trainer.cfg.dump(), "step": step, "iteration": step - 1}
            state |= {"data_digest": self.digests, "results": self.results, "has_memory": has_memory}
            save_checkpoint(path, state | ({"solver": self._trainer.solver.state_dict()} if solver else {}))

        on_main(write)

    def save_results(self) -> None:
        on_main(partial(write_json, self.folder.path / "results.json", self.results))


class Evaluations(HookBase):
    """Scores the model after the burn-in, every TEST.EVAL_PERIOD steps and at the end, and keeps the best one."""

    def __init__(self, cfg: CfgNode, tests: list[TestSet], keeper: Keeper) -> None:
        self._cfg, self._tests, self._keeper = cfg, tests, keeper

    def after_step(self) -> None:
        self.reach(self.trainer.iter + 1)

    def reach(self, step: int) -> None:
        cfg, results = self._cfg, self._keeper.results
        ends = {"burn_in": min(cfg.ISMT.BURN_IN_ITERS, cfg.SOLVER.MAX_ITER), "final": cfg.SOLVER.MAX_ITER}
        names = [name for name, end in ends.items() if step == end]
        if not self._tests or not (names or is_due(step, cfg.TEST.EVAL_PERIOD)):
            return
        metrics = score(self.trainer.model, cfg, self._tests, self._keeper.folder.path) | {"iteration": step}
        self.trainer.scalars |= {f"bbox/{key}": value for key, value in metrics.items() if "AP" in key}
        best = "best" not in results or metrics["AP"] > results["best"]["AP"]
        results |= dict.fromkeys([*names, "latest", *(["best"] if best else [])], metrics)
        if best:
            self._keeper.save_model(self._keeper.folder.best, step)
        self._keeper.save_results()


class Checkpoints(HookBase):
    """Saves periodically, at each stage's end and when asked to stop; and fills the memory before it is first used."""

    def __init__(self, cfg: CfgNode, keeper: Keeper) -> None:
        self._cfg, self._keeper = cfg, keeper
        self._filled = False
        self._last_save = 0.0

    def before_step(self) -> None:
        trainer = self.trainer
        if trainer.labeler is None or trainer.iter < self._cfg.ISMT.BURN_IN_ITERS or self._filled:
            return
        self._last_save = time.monotonic()
        if trainer.labeler.fill(self._keeper.digests["unlabeled"], self._pause_fill):
            self._keeper.save_memory(trainer.iter)
        self._filled = True

    def _pause_fill(self) -> None:
        overdue = time.monotonic() - self._last_save > SECONDS_BETWEEN_FILL_SAVES
        stop, overdue = map(any, zip(*all_gather((bool(self.trainer.stop), overdue)), strict=True))
        if stop or overdue:
            self._keeper.save_memory(self.trainer.iter)
            self._last_save = time.monotonic()
        if stop:
            raise Interrupted("Saved while filling the memory. Use --resume to go on.")

    def after_step(self) -> None:
        self.reach(self.trainer.iter + 1)

    def reach(self, step: int) -> None:
        cfg, trainer, keeper = self._cfg, self.trainer, self._keeper
        ends_stage = step in (cfg.ISMT.BURN_IN_ITERS, cfg.SOLVER.MAX_ITER)
        # A run that is skipping steps may be lost, so it must not push out the checkpoints from before.
        periodic = is_due(step, cfg.SOLVER.CHECKPOINT_PERIOD) and not trainer.skipped_in_a_row
        if ends_stage or periodic or trainer.stopping:
            keeper.save_checkpoint(step)
        self.publish(step)
        if trainer.stopping and step < cfg.SOLVER.MAX_ITER:
            raise Interrupted(f"Saved at step {step}. Use --resume to go on.")

    def publish(self, step: int) -> None:
        """Name a stage's last model. This follows its checkpoint, so a run resumed from that does it again."""
        if step == self._cfg.ISMT.BURN_IN_ITERS:
            self._keeper.save_model(self._keeper.folder.burn_in, step, solver=True)
        if step == self._cfg.SOLVER.MAX_ITER:
            self._keeper.save_model(self._keeper.folder.final, step)


def is_due(step: int, period: int) -> bool:
    return period > 0 and step % period == 0
