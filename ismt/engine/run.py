"""One run, from its config to its last file: checks, data, model, the starting point, and the trainer."""

import logging
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils.comm import get_rank, get_world_size, is_main_process

from ismt.config_checks import learns_from_unlabeled
from ismt.data.loader import TrainingBatches, prefetch
from ismt.data.splits import Splits
from ismt.deploy.inference import loader_workers
from ismt.engine import resuming
from ismt.engine.facts import describe
from ismt.engine.labelling import PseudoLabeler
from ismt.engine.milestones import Checkpoints, Evaluations, Keeper
from ismt.engine.process import start_logging
from ismt.engine.progress import Progress
from ismt.engine.ranks import on_main
from ismt.engine.rehearsal import rehearse
from ismt.engine.stopping import StopRequest
from ismt.engine.trainer import Trainer
from ismt.errors import UserError
from ismt.modeling.conventions import adopt_conventions
from ismt.modeling.meta_arch import InteractiveRCNN
from ismt.modeling.weights import load_weights
from ismt.pseudo_labels.memory import Memory
from ismt.storage.files import write_json, write_text
from ismt.storage.run_folder import RunFolder
from ismt.storage.weight_files import locate_weights, read_weights

logger = logging.getLogger(__name__)


class Run:
    """Construction checks everything and writes nothing. The caller holds the folder's lock."""

    def __init__(self, cfg: CfgNode, splits: Splits, device: torch.device, stop: StopRequest) -> None:
        self.cfg, self.splits, self.folder, self._stop = cfg, splits, RunFolder(cfg.OUTPUT_DIR), stop
        if learns_from_unlabeled(cfg) and not len(splits.unlabeled):
            raise UserError(
                "There are no unlabeled images. Pass --unlabeled FOLDER, or set DATASETS.UNLABELED or DATASETS.LABELED_PERCENT."
            )
        set_classes(cfg, splits.classes, splits.category_ids)
        self.facts = describe(splits)
        resumed = on_main(partial(resuming.latest_sound_step, self.folder))
        self._resumed = resumed is not None
        self._file = starting_file(cfg, cfg.MODEL.WEIGHTS if resumed is None else str(self.folder.checkpoint(resumed)))
        torch.manual_seed(cfg.SEED)
        self.model = InteractiveRCNN(cfg)
        self.start = 0
        if self._resumed:
            resuming.check_resume(cfg, self._file, self.facts)
            self.model.load_state_dict(self._file["model"])
            self.start = self._file["step"]
        elif self._file:
            fresh = load_weights(self.model, cfg, self._file, to_train=True)
            if not fresh and resuming.continues_burn_in(cfg, self._file, self.facts):
                self.start = self._file["step"]
        self.model.to(device)

    def train(self) -> None:
        """Take the remaining steps."""
        cfg = self.cfg
        start_logging(self.folder.path)
        self._introduce()
        if self.start <= cfg.ISMT.BURN_IN_ITERS and self.start < cfg.SOLVER.MAX_ITER:
            rehearse(cfg, self.model)
        on_main(self._record)
        with ExitStack() as cleanup:
            trainer = self.build_trainer(cleanup)
            results = dict(self._file["results"]) if self._resumed else {}
            if self.start < cfg.SOLVER.MAX_ITER:
                results.pop("final", None)
                on_main(partial(self.folder.final.unlink, missing_ok=True))
            keeper = Keeper(trainer, self.folder, self.facts["data_digest"], results)
            evaluations, checkpoints = Evaluations(cfg, self.splits.tests, keeper), Checkpoints(cfg, keeper)
            progress = Progress(cfg, self.folder.path, self.splits.unlabeled) if is_main_process() else None
            trainer.register_hooks([evaluations, progress, checkpoints])
            self._stop.listen_to_keyboard()
            keeper.save_results()
            if not self._resumed:
                # First of all, so that a folder that holds any model can be resumed.
                keeper.save_checkpoint(self.start)
            if self.start in (cfg.ISMT.BURN_IN_ITERS, cfg.SOLVER.MAX_ITER):
                if ("final" if self.start == cfg.SOLVER.MAX_ITER else "burn_in") not in results:
                    evaluations.reach(self.start)
                    keeper.save_checkpoint(self.start)
                checkpoints.publish(self.start)
            trainer.train(self.start, cfg.SOLVER.MAX_ITER)

    def build_trainer(self, cleanup: ExitStack) -> Trainer:
        cfg, splits, labeler = self.cfg, self.splits, None
        if learns_from_unlabeled(cfg):
            boxes_per_image = np.array([*self.facts["labeled_boxes"].values()]) / len(splits.labeled)
            memory = self._open_memory(cleanup) if is_main_process() else None
            labeler = PseudoLabeler(cfg, self.model, splits, memory, boxes_per_image)
        trainer = Trainer(cfg, self.model, labeler, self._stop)
        if self._resumed or (self.start and "solver" in self._file and resuming.same_structure(cfg, self._file)):
            trainer.solver.load_state_dict(self._file["solver"])
        batches = TrainingBatches(cfg, splits.labeled, splits.unlabeled, get_rank(), get_world_size())
        steps = range(self.start, cfg.SOLVER.MAX_ITER)
        trainer.batches = cleanup.enter_context(
            closing(prefetch(batches, steps, loader_workers(cfg, self.model.device)))
        )
        return trainer

    def _open_memory(self, cleanup: ExitStack) -> Memory:
        with ExitStack() as stack:
            snapshot = None
            if self._resumed and self._file["has_memory"]:
                snapshot = stack.enter_context(closing(Memory.open(self.folder.memory(self.start))))
            memory = Memory.create(self.folder.working_memory, snapshot)
        cleanup.callback(self.folder.working_memory.unlink, missing_ok=True)
        memory.set_facts(classes=self.splits.classes, category_ids=self.splits.category_ids)
        return cleanup.enter_context(closing(memory))

    def _introduce(self) -> None:
        facts = self.facts
        for note in self.splits.notes:
            logger.info("%s", note)
        logger.info(
            "%d labeled, %d unlabeled and %d test images; %d classes.",
            facts["labeled_images"], facts["unlabeled_images"], facts["test_images"], len(facts["classes"]),
        )  # fmt: skip
        processes = f"{get_world_size()} processes" if get_world_size() > 1 else "1 process"
        logger.info(
            "Training on %s in %s, with %s, into %s.",
            self.model.device.type,
            self.model.precision,
            processes,
            self.folder.path,
        )
        if self._resumed:
            logger.info("Resuming from %s.", self.folder.checkpoint(self.start))
        elif self.start:
            logger.info("Going on from the burn-in in %s, at step %d.", self.cfg.MODEL.WEIGHTS, self.start)

    def _record(self) -> None:
        path = self.folder.path
        write_text(path / "config.yaml", self.cfg.dump())
        write_json(path / "run.json", self.facts)
        write_text(path / "labeled_images.txt", "".join(f"{record['name']}\n" for record in self.splits.labeled))


def set_classes(cfg: CfgNode, classes: list[str], category_ids: list[int]) -> None:
    cfg.MODEL.CLASS_NAMES, cfg.MODEL.CATEGORY_IDS = classes, category_ids
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(classes)


def starting_file(cfg: CfgNode, name: str) -> dict[str, Any]:
    """The contents of a weights file, with the config set to its conventions; {} for no name."""
    if not name:
        return {}
    on_main(partial(locate_weights, name))  # one download, not one for each process
    path = locate_weights(name)
    file = read_weights(path)
    adopt_conventions(cfg, path, file)
    return file
