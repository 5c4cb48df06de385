"""The hook that tells how training goes: the console, metrics.json, TensorBoard and the pseudo labels' history."""

import datetime
import json
import logging
import statistics
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.utils.events import JSONWriter, TensorboardXWriter

from ismt.data.loader import Records
from ismt.engine.solver import rate_factor
from ismt.pseudo_labels.fusion import union
from ismt.report.findings import findings
from ismt.storage.files import write_text

logger = logging.getLogger(__name__)
PERIOD = 20
WATCHED_IMAGES = 4
WATCHED_TIMES = 5


class Progress(HookBase):
    """Runs on rank 0. Each line holds the means of the steps since the one before."""

    def __init__(self, cfg: CfgNode, folder: Path, unlabeled: Records) -> None:
        self._cfg, self._folder = cfg, folder
        self._window: dict[str, list[float]] = defaultdict(list)
        self._said: set[str] = set()
        spacing = max(1, len(unlabeled) // WATCHED_IMAGES)
        self._watched = [unlabeled[i] for i in range(0, len(unlabeled), spacing)][:WATCHED_IMAGES]
        span = cfg.SOLVER.MAX_ITER - cfg.ISMT.BURN_IN_ITERS
        self._watch_at = {cfg.ISMT.BURN_IN_ITERS + (span - 1) * k // (WATCHED_TIMES - 1) for k in range(WATCHED_TIMES)}
        # Per-class figures need more images than a line's, and would fill the log of a long run.
        self._quality_period = PERIOD * max(1, span // (PERIOD * 50))

    def before_train(self) -> None:
        for name in ("metrics.json", "pseudo_label_history.jsonl"):
            forget_from(self._folder / name, self.trainer.start_iter)
        self._writers = [JSONWriter(str(self._folder / "metrics.json")), TensorboardXWriter(str(self._folder))]

    def after_step(self) -> None:
        trainer, cfg = self.trainer, self._cfg
        step = trainer.iter + 1
        for name, value in trainer.scalars.items():
            self._window[name].append(value)
        if trainer.labeler and trainer.iter in self._watch_at:
            self._watch()
        notable = "bbox/AP" in trainer.scalars or step in (1, cfg.ISMT.BURN_IN_ITERS, cfg.SOLVER.MAX_ITER)
        if not (notable or step % PERIOD == 0 or trainer.stopping):
            return
        line = {name: statistics.fmean(values) for name, values in self._window.items()}
        self._window.clear()
        line["lr"] = cfg.SOLVER.BASE_LR * rate_factor(cfg.SOLVER, trainer.iter)
        checking = notable or step % self._quality_period == 0
        if trainer.labeler and trainer.labeler.box_counts:
            line |= trainer.labeler.report(with_quality=checking)
        trainer.storage.put_scalars(**line, smoothing_hint=False)
        for writer in self._writers:
            writer.write()
        self._print(step, line)
        if checking and step > cfg.ISMT.BURN_IN_ITERS:
            self._warn()

    def after_train(self) -> None:
        for writer in getattr(self, "_writers", []):
            with suppress(OSError):  # a full disk is reported by the write that met it
                writer.close()

    def _print(self, step: int, line: dict[str, float]) -> None:
        cfg = self._cfg
        burn_in = min(cfg.ISMT.BURN_IN_ITERS, cfg.SOLVER.MAX_ITER)
        steps_left: float = cfg.SOLVER.MAX_ITER - step
        if step <= burn_in:  # later steps have more images, and a teacher's pass costs about a third of a student's
            extra = (
                cfg.SOLVER.UNLABELED_IMS_PER_BATCH / cfg.SOLVER.IMS_PER_BATCH * (1.35 if self.trainer.labeler else 1)
            )
            steps_left += (cfg.SOLVER.MAX_ITER - burn_in) * extra
        stage = "burn-in" if step <= burn_in else "self-training" if self.trainer.labeler else "supervised"
        parts = [f"{stage} {step}/{cfg.SOLVER.MAX_ITER}"]
        for name, shown in (
            ("total_loss", "loss {:.3f}"),
            ("pseudo_boxes_per_image", "{:.1f} pseudo boxes an image"),
            ("pseudo/precision", "precision {:.2f}"),
            ("pseudo/recall", "recall {:.2f}"),
            ("time", "{:.2f} s a step"),
        ):
            if name in line:
                parts.append(shown.format(line[name]))
        logger.info("%s, about %s left", ", ".join(parts), datetime.timedelta(seconds=round(steps_left * line["time"])))

    def _warn(self) -> None:
        for finding in findings(self._folder):
            if finding.kind not in self._said:
                self._said.add(finding.kind)
                logger.warning("Warning: %s", finding.text)

    def _watch(self) -> None:
        with (self._folder / "pseudo_label_history.jsonl").open("a") as file:
            for record in self._watched:
                labels = union(self.trainer.labeler.curator.labels(record["key"]), self._cfg.ISMT.FUSION_IOU)
                about = {key: record[key] for key in ("key", "name", "file_name")}
                print(json.dumps({"iteration": self.trainer.iter, **about, "labels": labels.tolist()}), file=file)


def forget_from(path: Path, iteration: int) -> None:
    """Drop the lines of steps that a resumed run will take again, and a line that a kill cut short."""
    if path.exists():
        lines = [line for line in path.read_text().splitlines(keepends=True) if line.endswith("}\n")]
        write_text(path, "".join(line for line in lines if json.loads(line)["iteration"] < iteration))
