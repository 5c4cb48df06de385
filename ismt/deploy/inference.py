"""Running the teachers over many images, for the memory, for evaluation and for users alike."""

import os
import sys
from collections.abc import Generator, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.evaluation import inference_context
from tqdm import tqdm

from ismt.data.images import UnreadableImage
from ismt.data.loader import PlainBatches, Records, prefetch
from ismt.data.views import View
from ismt.errors import UserError
from ismt.modeling.lanes import in_lanes
from ismt.modeling.meta_arch import InteractiveRCNN

# Each lane holds a batch's features, so many cores share operators instead.
MAX_LANES = 8
# A log file keeps every update, so it gets few.
progress_bar = partial(tqdm, unit="image", mininterval=0.5 if sys.stderr.isatty() else 30)


class Detected(NamedTuple):
    size: tuple[int, int]  # height, width
    per_teacher: list[np.ndarray]  # (n, 6), in the original image's pixels


Found = dict[int, Detected | UnreadableImage]


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name.partition(":")[0] not in ("cpu", "cuda"):
        raise UserError(f"The device must be auto, cpu or cuda, not {name}.")
    if name != "cpu" and not torch.cuda.is_available():
        raise UserError(f"The device is set to {name}, but PyTorch finds no CUDA device.")
    return torch.device(name)


def loader_workers(cfg: CfgNode, device: torch.device) -> int:
    """By default, none where they would only take cores from a model on the CPU."""
    if cfg.DATALOADER.NUM_WORKERS >= 0:
        return cfg.DATALOADER.NUM_WORKERS
    if device.type == "cpu":
        return min(torch.get_num_threads() // 4, 2)
    cores = int(os.environ.get("SLURM_CPUS_PER_TASK", len(os.sched_getaffinity(0)) // torch.cuda.device_count()))
    return max(1, min(cores - 1, 6))


def detect_views(model: InteractiveRCNN, views: Sequence[View], *, to_label: bool = False) -> list[Detected]:
    """The tested teacher's detections or, for pseudo labels, every teacher's."""
    found = (model.label if to_label else model.detect)([view.tensor for view in views])
    return [
        Detected(view.placement.original_size, [view.placement.to_original(rows) for rows in per_teacher])
        for view, per_teacher in zip(views, found, strict=True)
    ]


def plan_batches(records: Records, size: int) -> list[list[int]]:
    """Batches of positions. Where sizes are known, images of one shape come together, and so can share a pass."""
    order = np.argsort([record.get("height", 1) / record.get("width", 1) for record in records], kind="stable")
    return [order[start : start + size].tolist() for start in range(0, len(order), size)]


def detect_batches(
    model: InteractiveRCNN, cfg: CfgNode, records: Records, batches: Sequence[Sequence[int]], *, to_label: bool = False
) -> Generator[Found, None, None]:
    """For each batch of positions, what was found at each, or why its image cannot be read."""
    source = PlainBatches(cfg, records)

    def detect(positions: Sequence[int], views: list[View | UnreadableImage]) -> Found:
        found = iter(detect_views(model, [view for view in views if isinstance(view, View)], to_label=to_label))
        return {i: next(found) if isinstance(view, View) else view for i, view in zip(positions, views, strict=True)}

    threads, cuda = torch.get_num_threads(), model.device.type == "cuda"
    with inference_context(model):
        if not cuda and 1 < threads <= MAX_LANES and len(records) >= threads * cfg.TEST.IMS_PER_BATCH:
            yield from in_lanes(lambda positions: detect(positions, source[positions]), batches, threads)
            return
        with closing(
            prefetch(source, batches, loader_workers(cfg, model.device) if len(batches) > 1 else 0, cuda)
        ) as loaded:
            yield from map(detect, batches, loaded)
