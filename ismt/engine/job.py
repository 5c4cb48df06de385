"""What `ismt train` does in each process, from its arguments."""

import logging
import secrets
import time
from argparse import Namespace
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from detectron2.config import CfgNode

from ismt.config_checks import check_training, check_values
from ismt.config_files import load_config
from ismt.data.splits import load_splits
from ismt.deploy.inference import choose_device
from ismt.engine.evaluation_run import evaluate_weights
from ismt.engine.launch import Place
from ismt.engine.process import join_job, start_logging
from ismt.engine.ranks import on_main
from ismt.engine.recipe import base_recipe, fit_recipe
from ismt.engine.run import Run
from ismt.engine.stopping import StopRequest
from ismt.engine.summary import conclude
from ismt.errors import INTERRUPTED_STATUS, Interrupted, UserError
from ismt.storage.run_folder import RunFolder, find_model, new_folder

logger = logging.getLogger(__name__)


def run_job(args: Namespace, stop: StopRequest, place: Place) -> None:
    try:
        work(args, stop, place)
    except torch.OutOfMemoryError as error:
        raise SystemExit("error: The GPU ran out of memory. Raise SOLVER.MICRO_BATCHES, then use --resume.") from error
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or "gloo" in str(error).lower():
            reason = str(error).partition("\n")[0]
            raise SystemExit(f"error: Process {place.rank} lost touch with the others: {reason}") from error
        raise
    except (UserError, Interrupted) as error:
        if place.local_rank == 0:
            raise
        # Each machine's first process has the same to say. A launcher must not end it before it has.
        time.sleep(2)
        raise SystemExit(INTERRUPTED_STATUS if isinstance(error, Interrupted) else 2) from error


def work(args: Namespace, stop: StopRequest, place: Place) -> None:
    cfg, automatic = read_config(args)
    check_values(cfg)
    device = join_job(cfg, place)
    start_logging()
    with ExitStack() as cleanup:
        if place.processes > 1:
            cleanup.callback(dist.destroy_process_group)
        if args.eval_only:
            evaluate_weights(cfg, device)
            return
        if not automatic:
            check_training(cfg, place.processes)
        if cfg.SEED < 0:
            cfg.SEED = on_main(partial(random_seed, Path(cfg.OUTPUT_DIR), args.resume))
        # The data is read first, so that bad data leaves no folder behind.
        splits = load_splits(cfg)
        if automatic:
            fit_recipe(cfg, splits, device, args.opts)
            check_training(cfg, place.processes)
        cfg.OUTPUT_DIR = on_main(partial(claim_folder, cfg, args.resume, cleanup))
        twin = twin_config(cfg)
        Run(cfg, splits, device, stop).train()
        if args.twin:
            logger.info("Now the supervised twin, to show what the unlabeled images added.")
            on_main(partial(claim_folder, twin, True, cleanup))
            Run(twin, splits, device, stop).train()
            start_logging(Path(cfg.OUTPUT_DIR))
        on_main(partial(conclude, Path(cfg.OUTPUT_DIR)))


def read_config(args: Namespace) -> tuple[CfgNode, bool]:
    """The config, and whether its sizes are still to be fitted to the device and the data."""
    if args.config_file:
        return load_config(args.config_file, args.opts), False
    given = load_config(base_recipe(gpu=False), args.opts)
    saved = Path(given.OUTPUT_DIR) / "config.yaml"
    if (args.resume or args.eval_only) and saved.is_file():
        cfg = load_config(saved, args.opts)
        if args.eval_only and "MODEL.WEIGHTS" not in args.opts:
            cfg.MODEL.WEIGHTS = str(find_model(saved.parent))
        return cfg, False
    cfg = load_config(
        base_recipe(gpu=choose_device(given.MODEL.DEVICE).type == "cuda"), ["DATASETS.HOLD_OUT", "0.15", *args.opts]
    )
    if not cfg.DATASETS.TRAIN and not args.eval_only:
        raise UserError("Pass --labeled PATH and --unlabeled FOLDER, or --config-file FILE.")
    return cfg, True


def random_seed(folder: Path, resume: bool) -> int:
    """A new seed, or the one that the run being resumed drew."""
    saved = folder / "config.yaml"
    return load_config(saved).SEED if resume and saved.is_file() else secrets.randbelow(2**31)


def claim_folder(cfg: CfgNode, resume: bool, cleanup: ExitStack) -> str:
    """Lock the run's folder. A new run never gets one that holds another."""
    folder = RunFolder(cfg.OUTPUT_DIR)
    if cfg.ISMT.NUMBER_OUTPUT_DIR and not resume and folder.holds_run():
        folder = RunFolder(new_folder(folder.path.resolve(), 2))
        logger.info("%s holds an earlier run, so this one goes into %s.", cfg.OUTPUT_DIR, folder.path)
    cleanup.callback(folder.unlock)
    folder.lock()
    if not resume and folder.holds_run():
        raise UserError(f"{folder.path} holds an earlier run. Add --resume to continue it, or choose another folder.")
    return str(folder.path)


def twin_config(cfg: CfgNode) -> CfgNode:
    """The supervised twin, in a subfolder, going on from the run's own burn-in."""
    twin, folder = cfg.clone(), RunFolder(cfg.OUTPUT_DIR)
    twin.ISMT.SUPERVISED_TWIN = True
    twin.OUTPUT_DIR, twin.MODEL.WEIGHTS = str(folder.path / "twin"), str(folder.burn_in)
    return twin
