"""The hooks that evaluate, save, and fill the memory between the stages. Every rank runs them.

A `step` is a number of steps done. Both hooks also act on the step that a run starts from, which completes whatever
a kill or a signal cut short there.
"""

import shlex
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import HookBase

from ismt.config_checks import stage_ends
from ismt.data.splits import TestSet
from ismt.engine.ranks import all_gather, on_main
from ismt.engine.scoring import score
from ismt.errors import Interrupted, UserError
from ismt.storage.checkpoint import save_checkpoint
from ismt.storage.files import replacing, write_json
from ismt.storage.run_folder import RunFolder

SECONDS_BETWEEN_FILL_SAVES = 60.0


class Evaluations(HookBase):
    """Scores the model after the burn-in, every TEST.EVAL_PERIOD steps and at the end."""

    def __init__(self, cfg: CfgNode, tests: list[TestSet], earlier: Mapping[str, Any]) -> None:
        self._cfg, self._tests, self._folder, self._ends = cfg, tests, Path(cfg.OUTPUT_DIR), stage_ends(cfg)
        # A stage that has been lengthened has no result yet.
        self.results = {k: v for k, v in earlier.items() if k not in self._ends or v["iteration"] == self._ends[k]}

    def before_train(self) -> None:
        self._write()
        self._reach(self.trainer.start_iter)

    def after_step(self) -> None:
        self._reach(self.trainer.iter + 1)

    def _reach(self, step: int) -> None:
        trainer, results = self.trainer, self.results
        names = [name for name, end in self._ends.items() if step == end]
        if names or is_due(step, self._cfg.TEST.EVAL_PERIOD, trainer):
            names.append("latest")
        if not self._tests or all(results.get(name, {}).get("iteration") == step for name in names):
            return
        try:
            metrics = score(trainer.model, self._cfg, self._tests, self._folder, trainer.stop) | {"iteration": step}
        except Interrupted:  # saving cannot wait, and the resumed run will evaluate
            trainer.stopping = True
            return
        trainer.scalars |= {f"bbox/{key}": value for key, value in metrics.items() if "AP" in key}
        if "best" not in results or metrics["AP"] > results["best"]["AP"]:
            names.append("best")
        results |= dict.fromkeys(names, metrics)
        self._write()

    def _write(self) -> None:
        on_main(partial(write_json, self._folder / "results.json", self.results))


class Checkpoints(HookBase):
    """Saves periodically, with each named model and when asked to stop; and fills the memory before its first use."""

    def __init__(self, cfg: CfgNode, digests: dict[str, str], results: Mapping[str, Any]) -> None:
        self._cfg, self._folder, self._digests, self._results = cfg, RunFolder(cfg.OUTPUT_DIR), digests, results
        self._advice = f"To go on, add: --resume --output {shlex.quote(cfg.OUTPUT_DIR)}"
        self._filled = False
        self._last_save = 0.0

    def before_train(self) -> None:
        self._reach(self.trainer.start_iter, due=False)

    def before_step(self) -> None:
        trainer = self.trainer
        if trainer.labeler is None or trainer.iter < self._cfg.ISMT.BURN_IN_ITERS or self._filled:
            return
        self._last_save = time.monotonic()
        if trainer.labeler.fill(self._digests["unlabeled"], self._pause_fill):
            on_main(partial(self._save_memory, trainer.iter))
        self._filled = True

    def after_step(self) -> None:
        step = self.trainer.iter + 1
        self._reach(step, is_due(step, self._cfg.SOLVER.CHECKPOINT_PERIOD, self.trainer))

    def _reach(self, step: int, due: bool) -> None:
        folder, ends = self._folder, stage_ends(self._cfg)
        best = self._results.get("best", {}).get("iteration")
        models = {folder.best: best, folder.burn_in: ends["burn_in"], folder.final: ends["final"]}
        named = [path for path, its_step in models.items() if its_step == step]
        if self._cfg.DATASETS.TEST or self._cfg.DATASETS.HOLD_OUT:
            # A run is finished when it has a final model, so that must wait for an evaluation that was cut short.
            named = [path for path in named if path != folder.final or "final" in self._results]
        if due or named or self.trainer.stopping:
            on_main(partial(self._save, step, named))
        if self.trainer.stopping:
            raise Interrupted(f"Saved step {step}. {self._advice}")

    def _pause_fill(self) -> None:
        overdue = time.monotonic() - self._last_save > SECONDS_BETWEEN_FILL_SAVES
        stop, overdue = map(any, zip(*all_gather((bool(self.trainer.stop), overdue)), strict=True))
        if stop or overdue:
            on_main(partial(self._save_memory, self.trainer.iter))
            self._last_save = time.monotonic()
        if stop:
            raise Interrupted(f"Saved while filling the memory. {self._advice}")

    def _save(self, step: int, named: list[Path]) -> None:
        """The snapshot, its checkpoint, then the named models: a kill leaves none of them without the ones before."""
        trainer, cfg, folder = self.trainer, self._cfg, self._folder
        weights = {name: value.cpu() for name, value in trainer.model.state_dict().items()}
        if not all(value.isfinite().all() for value in weights.values()):
            raise UserError(f"The weights are not finite at step {step}. Lower SOLVER.BASE_LR, then use --resume.")
        model = {"model": weights, "config": cfg.dump(), "step": step, "iteration": step - 1}
        model |= {"data_digest": self._digests, "results": self._results}
        trainable = model | {"solver": trainer.solver.state_dict()}
        if has_memory := trainer.labeler is not None and step >= cfg.ISMT.BURN_IN_ITERS:
            self._save_memory(step)
        save_checkpoint(folder.checkpoint(step), trainable | {"has_memory": has_memory})
        for path in named:
            save_checkpoint(path, trainable if path == folder.burn_in else model)
        folder.prune(cfg.SOLVER.CHECKPOINTS_KEPT)

    def _save_memory(self, step: int) -> None:
        with replacing(self._folder.memory(step)) as temporary:
            self.trainer.labeler.curator.save(temporary)


def is_due(step: int, period: int, trainer: Any) -> bool:
    """Never while steps are being skipped: a model that may be lost must not push out the checkpoints before it."""
    return step > 0 and period > 0 and step % period == 0 and not trainer.skipped_in_a_row
