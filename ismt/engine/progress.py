"""The hook that tells how training goes: the console, metrics.json, TensorBoard and the pseudo labels' history."""

import datetime
import logging
import statistics
from collections import defaultdict
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.engine import HookBase

from ismt.config_checks import stage_ends
from ismt.data.loader import Records
from ismt.engine.journal import Events, JsonLines
from ismt.engine.solver import rate_factor
from ismt.pseudo_labels.fusion import union
from ismt.report.findings import findings

logger = logging.getLogger(__name__)
PERIOD = 20
WATCHED_IMAGES = 4
WATCHED_TIMES = 5
# Steps of self-training before anything is said to be going wrong: fewer are noise.
WARNINGS_AFTER = 100
SHOWN = {
    "total_loss": "loss {:.3f}",
    "pseudo_boxes_per_image": "{:.1f} pseudo boxes an image",
    "pseudo/precision": "precision {:.2f}",
    "pseudo/recall": "recall {:.2f}",
    "time": "{:.2f} s a step",
}


class Progress(HookBase):
    """Runs on rank 0. Each line holds the means of the steps since the one before."""

    def __init__(self, cfg: CfgNode, unlabeled: Records) -> None:
        self._cfg, self._folder = cfg, Path(cfg.OUTPUT_DIR)
        self._burn_in, self._end = stage_ends(cfg)["burn_in"], cfg.SOLVER.MAX_ITER
        self._window: dict[str, list[float]] = defaultdict(list)
        self._said: set[str] = set()
        spacing = max(1, len(unlabeled) // WATCHED_IMAGES)
        self._watched = [unlabeled[i] for i in range(0, len(unlabeled), spacing)][:WATCHED_IMAGES]
        span = self._end - self._burn_in
        self._watch_at = {self._burn_in + (span - 1) * k // (WATCHED_TIMES - 1) for k in range(WATCHED_TIMES)}
        # Per-class figures need more images than a line's, and would fill the log of a long run.
        self._quality_period = PERIOD * max(1, span // (PERIOD * 50))
        # Looking for trouble reads all of metrics.json.
        self._warning_period = max(WARNINGS_AFTER, span // 10)
        self._next_warning = self._burn_in + WARNINGS_AFTER

    def before_train(self) -> None:
        start = self.trainer.start_iter
        self._history = JsonLines(self._folder / "pseudo_label_history.jsonl", start)
        self._journals = JsonLines(self._folder / "metrics.json", start), Events(self._folder, start)
        if start and self.trainer.scalars:  # an evaluation that was owed
            self._write(start, self.trainer.scalars)

    def after_step(self) -> None:
        trainer = self.trainer
        step = trainer.iter + 1
        for name, value in trainer.scalars.items():
            self._window[name].append(value)
        if trainer.labeler and trainer.iter in self._watch_at:
            self._watch()
        evaluated = "bbox/AP" in trainer.scalars
        notable = evaluated or step in (1, self._burn_in, self._end)
        if not (notable or step % PERIOD == 0 or trainer.stopping):
            return
        line = {name: statistics.fmean(values) for name, values in self._window.items()}
        self._window.clear()
        line["lr"] = self._cfg.SOLVER.BASE_LR * rate_factor(self._cfg.SOLVER, trainer.iter)
        if trainer.labeler and trainer.labeler.box_counts:
            line |= trainer.labeler.report(with_quality=notable or step % self._quality_period == 0)
        self._write(step, line)
        self._print(step, line)
        if self._next_warning <= step < self._end:
            self._next_warning = step + self._warning_period
            self._warn()

    def _write(self, step: int, line: dict[str, float]) -> None:
        for journal in self._journals:
            journal.add(step - 1, line)

    def _print(self, step: int, line: dict[str, float]) -> None:
        solver, labeler = self._cfg.SOLVER, self.trainer.labeler
        steps_left: float = self._end - step
        if step <= self._burn_in:  # later steps have more images, and a teacher costs about a third of a student
            extra = solver.UNLABELED_IMS_PER_BATCH / solver.IMS_PER_BATCH * (1.35 if labeler else 1)
            steps_left += (self._end - self._burn_in) * extra
        stage = "burn-in" if step <= self._burn_in else "self-training" if labeler else "supervised"
        figures = ", ".join(shown.format(line[name]) for name, shown in SHOWN.items() if name in line)
        left = datetime.timedelta(seconds=round(steps_left * line["time"]))
        logger.info("%s %d/%d, %s, about %s left", stage, step, self._end, figures, left)

    def _warn(self) -> None:
        for finding in findings(self._folder):
            if finding.kind not in self._said:
                self._said.add(finding.kind)
                logger.warning("Warning: %s", finding.text)

    def _watch(self) -> None:
        for record in self._watched:
            labels = union(self.trainer.labeler.curator.labels(record["key"]), self._cfg.ISMT.FUSION_IOU)
            about = {key: record[key] for key in ("key", "name", "file_name")}
            self._history.add(self.trainer.iter, about | {"labels": labels.tolist()})
