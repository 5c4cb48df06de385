"""Preparing one process of a job: its device, threads, process group and log."""

import logging
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from detectron2.config import CfgNode
from detectron2.utils.comm import get_rank

from ismt.deploy.inference import choose_device
from ismt.engine.launch import Place
from ismt.errors import UserError


def join_job(cfg: CfgNode, place: Place) -> torch.device:
    device = choose_device(cfg.MODEL.DEVICE)
    if device.type == "cuda":
        gpus = torch.cuda.device_count()
        # Slurm may show each task only its own GPU.
        if place.local_rank >= gpus and not (gpus == 1 and "SLURM_LOCALID" in os.environ):
            raise UserError(f"{place.local_processes} processes were started on a machine with {gpus} GPUs.")
        device = torch.device("cuda", place.local_rank % gpus if device.index is None else device.index)
        torch.cuda.set_device(device)
    elif "OMP_NUM_THREADS" not in os.environ and "SLURM_CPUS_PER_TASK" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // place.local_processes))
    if place.processes > 1 and not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, place.url, world_size=place.processes, rank=place.rank)
    return device


def start_logging(folder: Path | None = None) -> None:
    """Rank 0 logs to the console and to the folder's log.txt. Other ranks print their errors only."""
    logger = logging.getLogger("ismt")
    for handler in logger.handlers[:]:
        logger.removeHandler(handler)
        handler.close()
    logger.setLevel(logging.INFO if get_rank() == 0 else logging.ERROR)
    handlers: list[logging.Handler] = [logging.StreamHandler(sys.stdout)]
    if folder is not None and get_rank() == 0:
        handlers.append(logging.FileHandler(folder / "log.txt", encoding="utf-8", errors="backslashreplace"))
    for handler in handlers:
        handler.setFormatter(logging.Formatter("[%(asctime)s] %(message)s", "%m/%d %H:%M:%S"))
        logger.addHandler(handler)
    logger.propagate = False
    logging.raiseExceptions = False  # a full disk is reported once, by the next save
    # TrainerBase logs a traceback for every exception, also for those that are messages to the user.
    logging.getLogger("detectron2.engine.train_loop").disabled = True
