"""What `ismt train` does in each process, from its arguments."""

import logging
import time
from argparse import Namespace
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from detectron2.config import CfgNode

from ismt.config_checks import check_training, check_values, learns_from_unlabeled, require
from ismt.data.splits import load_splits
from ismt.engine.evaluation_run import evaluate_weights
from ismt.engine.launch import Place
from ismt.engine.process import joined, log_to
from ismt.engine.ranks import on_main
from ismt.engine.recipe import fit_recipe
from ismt.engine.run import Run
from ismt.engine.scoring import check_tests
from ismt.engine.settings import evaluation_config, random_seed, training_config
from ismt.engine.stopping import StopRequest
from ismt.engine.summary import conclude
from ismt.errors import EXPLAINABLE, INTERRUPTED_STATUS, Interrupted, UserError
from ismt.storage.run_folder import RunFolder, new_folder

logger = logging.getLogger(__name__)


def run_job(args: Namespace, stop: StopRequest, place: Place) -> None:
    """Each machine's first process speaks for the others, which meet the same errors."""
    try:
        work(args, stop, place)
    except (*EXPLAINABLE, Interrupted) as error:
        if place.local_rank == 0:
            raise
        time.sleep(2)  # or a launcher might end that process before it has spoken
        raise SystemExit(INTERRUPTED_STATUS if isinstance(error, Interrupted) else 2) from error


def work(args: Namespace, stop: StopRequest, place: Place) -> None:
    try:
        (evaluate if args.eval_only else train)(args, stop, place)
    except torch.OutOfMemoryError as error:  # of this process alone
        remedy = "Raise SOLVER.MICRO_BATCHES or lower TEST.IMS_PER_BATCH, then use --resume."
        raise SystemExit(f"error: The GPU ran out of memory. {remedy}") from error
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
            raise
        reason = str(error).partition("\n")[0]
        raise UserError(f"Process {place.rank} lost touch with the others: {reason}") from error


def evaluate(args: Namespace, stop: StopRequest, place: Place) -> None:
    cfg = evaluation_config(args)
    check_values(cfg)
    with joined(cfg, place) as device:
        evaluate_weights(cfg, device, stop)


def train(args: Namespace, stop: StopRequest, place: Place) -> None:
    cfg, unfitted = training_config(args)
    check_values(cfg)
    with joined(cfg, place) as device, ExitStack() as locks:
        if not unfitted:
            check_training(cfg, place.processes)
        if cfg.SEED < 0:
            cfg.SEED = on_main(partial(random_seed, RunFolder(cfg.OUTPUT_DIR), args.resume))
        # The data is read first, so that bad data leaves no folder behind.
        splits = load_splits(cfg)
        if unfitted:
            fit_recipe(cfg, splits, device, args.opts)
            check_training(cfg, place.processes)
        check_unlabeled(cfg, len(splits.unlabeled), args.twin)
        check_tests(splits.tests)

        def train_one(cfg: CfgNode, resume: bool) -> None:
            cfg.OUTPUT_DIR = on_main(partial(claim_folder, cfg, resume, locks))
            log_to(Path(cfg.OUTPUT_DIR))
            Run(cfg, splits, device, stop).train()

        train_one(cfg, args.resume)
        if args.twin:
            logger.info("Now the supervised twin, to show what the unlabeled images added.")
            train_one(twin_config(cfg), resume=True)
            log_to(Path(cfg.OUTPUT_DIR))
        on_main(partial(conclude, Path(cfg.OUTPUT_DIR)))


def check_unlabeled(cfg: CfgNode, images: int, twin: bool) -> None:
    require(
        images > 0 or not learns_from_unlabeled(cfg),
        "There are no unlabeled images. Pass --unlabeled FOLDER, or set DATASETS.UNLABELED or "
        "DATASETS.LABELED_PERCENT.",
    )
    require(learns_from_unlabeled(cfg) or not twin, "This run uses no unlabeled images, so --twin would repeat it.")


def claim_folder(cfg: CfgNode, resume: bool, locks: ExitStack) -> str:
    """Lock the run's folder. A new run never gets one that holds another."""
    folder = RunFolder(cfg.OUTPUT_DIR)
    if cfg.ISMT.NUMBER_OUTPUT_DIR and not resume and folder.holds_run():
        folder = RunFolder(new_folder(folder.path.resolve(), 2))
        logger.info("%s holds an earlier run, so this one goes into %s.", cfg.OUTPUT_DIR, folder.path)
    locks.enter_context(folder.locked())
    if not resume and folder.holds_run():
        raise UserError(f"{folder.path} holds an earlier run. Add --resume to continue it, or choose another folder.")
    return str(folder.path)


def twin_config(cfg: CfgNode) -> CfgNode:
    """The supervised twin, in a subfolder, going on from the run's own burn-in."""
    twin, folder = cfg.clone(), RunFolder(cfg.OUTPUT_DIR)
    twin.ISMT.SUPERVISED_TWIN = True
    twin.OUTPUT_DIR, twin.MODEL.WEIGHTS = str(folder.path / "twin"), str(folder.burn_in)
    return twin
