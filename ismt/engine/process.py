"""Preparing one process of a job: its device, threads, process group and log."""

import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from logging.handlers import BufferingHandler
from multiprocessing.util import register_after_fork
from pathlib import Path

import torch
import torch.distributed as dist
from detectron2.config import CfgNode
from detectron2.utils.comm import is_main_process

from ismt.deploy.inference import choose_device
from ismt.engine.launch import Place, follow_parent, slurm_tasks
from ismt.errors import Interrupted, UserError

package_logger = logging.getLogger("ismt")
FORMAT = logging.Formatter("[%(asctime)s] %(message)s", "%m/%d %H:%M:%S")


@contextmanager
def joined(cfg: CfgNode, place: Place) -> Iterator[torch.device]:
    """This process's device, for as long as it is a member of the job."""
    device = claim_device(cfg, place)
    with ExitStack() as cleanup:
        cleanup.enter_context(console_log(place.rank))
        # A killed process's loader workers would live on, and keep its sockets open: the others would wait for ever.
        register_after_fork(cleanup, lambda _: threading.Thread(target=follow_parent, daemon=True).start())
        if place.processes > 1:
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, place.url, world_size=place.processes, rank=place.rank)
            cleanup.push(leave_group)
        yield device


def leave_group(kind: type[BaseException] | None, *_: object) -> None:
    """Only when all ranks leave together. After one rank's own failure, NCCL could wait here for the others."""
    if kind is None or issubclass(kind, UserError | Interrupted):
        dist.destroy_process_group()


def claim_device(cfg: CfgNode, place: Place) -> torch.device:
    device = choose_device(cfg.MODEL.DEVICE)
    if device.type == "cuda":
        gpus = torch.cuda.device_count()
        # Slurm may show each task only its own GPU.
        own_gpu = gpus == 1 and slurm_tasks() == place.processes
        if place.local_processes > (gpus if device.index is None else 1) and not own_gpu:
            raise UserError(f"{place.local_processes} processes cannot share {device} on a machine with {gpus} GPUs.")
        device = torch.device("cuda", place.local_rank % gpus if device.index is None else device.index)
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
    if "OMP_NUM_THREADS" not in os.environ and "SLURM_CPUS_PER_TASK" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // place.local_processes))
    return device


@contextmanager
def console_log(rank: int) -> Iterator[None]:
    """Rank 0 logs to the console, and keeps its first lines for `log_to`. Other ranks print their errors only."""
    before = package_logger.handlers, package_logger.propagate
    console = logging.StreamHandler(sys.stdout)
    console.setFormatter(FORMAT)
    package_logger.handlers, package_logger.propagate = [console, BufferingHandler(1000)], False
    package_logger.setLevel(logging.INFO if rank == 0 else logging.ERROR)
    logging.raiseExceptions = False  # a full disk is reported once, by the next save
    # TrainerBase logs a traceback for every exception, also for those that are messages to the user.
    logging.getLogger("detectron2.engine.train_loop").disabled = True
    try:
        yield
    finally:
        with suppress(OSError):
            package_logger.handlers[-1].close()
        package_logger.handlers, package_logger.propagate = before


def log_to(folder: Path) -> None:
    """Inside `joined`, rank 0 logs to this folder's log.txt from now on."""
    if is_main_process():
        file = logging.FileHandler(folder / "log.txt", encoding="utf-8", errors="backslashreplace")
        file.setFormatter(FORMAT)
        previous, package_logger.handlers[-1] = package_logger.handlers[-1], file
        for record in getattr(previous, "buffer", ()):
            file.handle(record)
        previous.close()
