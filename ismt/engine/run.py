"""One run, from its config and data to its last model."""

import logging
import math
from contextlib import ExitStack, closing

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils.comm import get_rank, get_world_size, is_main_process

from ismt.config_checks import learns_from_unlabeled
from ismt.data.loader import PlainBatches, TrainingBatches, prefetch
from ismt.data.splits import Splits
from ismt.data.views import View
from ismt.deploy.inference import loader_workers
from ismt.engine.facts import describe
from ismt.engine.labelling import PseudoLabeler
from ismt.engine.milestones import Checkpoints, Evaluations
from ismt.engine.progress import Progress
from ismt.engine.ranks import on_main
from ismt.engine.rehearsal import rehearse
from ismt.engine.start import set_classes, starting_point
from ismt.engine.stopping import StopRequest
from ismt.engine.trainer import Trainer
from ismt.modeling.calibration import calibrate_pyramid
from ismt.pseudo_labels.memory import Memory
from ismt.storage.files import write_json, write_text
from ismt.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)
CALIBRATION_IMAGES = 8


class Run:
    """Construction checks the weights or the checkpoint, and writes nothing. The caller holds the folder's lock."""

    def __init__(self, cfg: CfgNode, splits: Splits, device: torch.device, stop: StopRequest) -> None:
        self.cfg, self.splits, self.folder, self._stop = cfg, splits, RunFolder(cfg.OUTPUT_DIR), stop
        set_classes(cfg, splits.classes, splits.category_ids)
        self.facts = describe(splits)
        self.model, self._start = starting_point(cfg, self.folder, self.facts["data_digest"])
        self.start = self._start.step
        self.model.to(device)

    def train(self) -> None:
        """Take the remaining steps."""
        cfg = self.cfg
        self._introduce()
        if self.start <= cfg.ISMT.BURN_IN_ITERS and self.start < cfg.SOLVER.MAX_ITER:
            rehearse(cfg, self.model)
        if self._start.new_pyramid and cfg.MODEL.FPN.CALIBRATE:
            self._calibrate()
        on_main(self._prepare_folder)
        with ExitStack() as cleanup:
            trainer = self.build_trainer(cleanup)
            evaluations = Evaluations(cfg, self.splits.tests, self._start.results)
            progress = Progress(cfg, self.splits.unlabeled) if is_main_process() else None
            checkpoints = Checkpoints(cfg, self.facts["data_digest"], evaluations.results)
            # A checkpoint comes last, so that the files of a run resumed from it lack nothing of its step.
            trainer.register_hooks([evaluations, progress, checkpoints])
            self._stop.listen_to_keyboard()
            trainer.train(self.start, cfg.SOLVER.MAX_ITER)

    def build_trainer(self, cleanup: ExitStack) -> Trainer:
        """A trainer with no hooks. `cleanup` ends its loader and its memory."""
        cfg, splits, labeler = self.cfg, self.splits, None
        if learns_from_unlabeled(cfg):
            # The thresholds leave out empty images, so this does too.
            with_boxes = sum(bool(record["annotations"]) for record in splits.labeled)
            boxes_per_image = np.array([*self.facts["labeled_boxes"].values()]) / with_boxes
            memory = self._open_memory(cleanup) if is_main_process() else None
            labeler = PseudoLabeler(cfg, self.model, splits, memory, boxes_per_image)
        trainer = cleanup.enter_context(closing(Trainer(cfg, self.model, labeler, self._stop)))
        if self._start.solver:
            trainer.solver.load_state_dict(self._start.solver)
        batches = TrainingBatches(cfg, splits.labeled, splits.unlabeled, get_rank(), get_world_size())
        steps, device = range(self.start, cfg.SOLVER.MAX_ITER), self.model.device
        loader = prefetch(batches, steps, loader_workers(cfg, device), pin=device.type == "cuda")
        trainer.batches = cleanup.enter_context(closing(loader))
        return trainer

    def _calibrate(self) -> None:
        labeled = self.splits.labeled
        views = PlainBatches(self.cfg, labeled)[range(0, len(labeled), math.ceil(len(labeled) / CALIBRATION_IMAGES))]
        if images := [view.tensor for view in views if isinstance(view, View)]:
            calibrate_pyramid(self.model, images)

    def _open_memory(self, cleanup: ExitStack) -> Memory:
        path, snapshot = self.folder.working_memory, self.folder.memory(self.start)
        cleanup.callback(path.unlink, missing_ok=True)
        memory = cleanup.enter_context(closing(Memory.create(path, snapshot if self._start.has_memory else None)))
        memory.set_facts(classes=self.splits.classes, category_ids=self.splits.category_ids)
        return memory

    def _introduce(self) -> None:
        for note in self.splits.notes:
            logger.info("%s", note)
        counts = [self.facts[f"{kind}_images"] for kind in ("labeled", "unlabeled", "test")]
        logger.info("%d labeled, %d unlabeled and %d test images; %d classes.", *counts, len(self.splits.classes))
        processes = f"{get_world_size()} processes" if get_world_size() > 1 else "1 process"
        hardware = f"{self.model.device.type} in {self.model.precision}, with {processes}"
        logger.info("Training on %s, into %s.", hardware, self.folder.path)

    def _prepare_folder(self) -> None:
        self.folder.rewind(self.start)
        if self._start.lengthened:
            self.folder.final.unlink(missing_ok=True)
        path = self.folder.path
        write_text(path / "config.yaml", self.cfg.dump())
        write_json(path / "run.json", self.facts)
        write_text(path / "labeled_images.txt", "".join(f"{record['name']}\n" for record in self.splits.labeled))
