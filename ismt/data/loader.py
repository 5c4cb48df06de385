"""The batches of training and of inference.

A step's images and their augmentation follow from the seed, the step and each image's place in it. So a run resumes
anywhere at once, and sees the same data on any number of processes or workers.
"""

import signal
from collections import abc
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import cv2
import numpy as np
from detectron2.config import CfgNode
from numpy.random import Generator, default_rng
from torch.utils.data import DataLoader, Dataset

from ismt.data.images import UnreadableImage
from ismt.data.views import Picture, Placement, View, Viewer, blend

T = TypeVar("T")
Records = Sequence[dict[str, Any]]
LABELED, UNLABELED, STAND_INS, SIZES = range(4)
Sources = list[tuple[int, Placement]]  # the images that a view shows, by position: its own, and any blended into it


class Draw(NamedTuple):
    """An image's turn in a step."""

    position: int
    visit: int  # how many turns it has had
    size: int
    rng: Generator


class Labeled(NamedTuple):
    view: View
    targets: np.ndarray  # (G, 5) box and class in the view; class -1 for a crowd


class Unlabeled(NamedTuple):
    position: int  # in the unlabeled set
    for_teachers: View
    view: View
    sources: Sources


class Batch(NamedTuple):
    """One process's share of a step. An image that cannot be read leaves None in its place, and a message."""

    labeled: list[Labeled | None]
    unlabeled: list[Unlabeled | None]
    problems: list[str]


@lru_cache(maxsize=8)
def shuffled(seed: int, stream: int, epoch: int, size: int) -> np.ndarray:
    return default_rng([seed, stream, epoch]).permutation(size)


class TrainingBatches(Dataset[Batch]):
    """Indexed by step. Unlabeled images join after the burn-in; in a supervised twin, labeled ones stand in."""

    def __init__(self, cfg: CfgNode, labeled: Records, unlabeled: Records, rank: int = 0, processes: int = 1) -> None:
        self._cfg, self._labeled, self._unlabeled = cfg, labeled, unlabeled
        self._rank, self._processes = rank, processes
        self._viewer = Viewer(cfg)

    def __getitem__(self, step: int) -> Batch:
        cfg, problems = self._cfg, []
        # One size for all of a step's images keeps padding small.
        size = self._viewer.training_size(default_rng([cfg.SEED, SIZES, step]))

        def load(make: Callable[[Draw], T], stream: int, step: int, count: int, total: int) -> list[T | None]:
            samples: list[T | None] = []
            for place in range(step * count, (step + 1) * count)[self._rank :: self._processes]:
                position = int(shuffled(cfg.SEED, stream, place // total, total)[place % total])
                try:
                    samples.append(
                        make(Draw(position, place // total, size, default_rng([cfg.SEED, stream, place, 1])))
                    )
                except UnreadableImage as error:
                    samples.append(None)
                    problems.append(str(error))
            return samples

        labeled = load(self._load_labeled, LABELED, step, cfg.SOLVER.IMS_PER_BATCH, len(self._labeled))
        later, count = step - cfg.ISMT.BURN_IN_ITERS, cfg.SOLVER.UNLABELED_IMS_PER_BATCH
        if later < 0:
            return Batch(labeled, [], problems)
        if cfg.ISMT.SUPERVISED_TWIN:
            return Batch(labeled + load(self._load_stand_in, STAND_INS, later, count, len(self._labeled)), [], problems)
        return Batch(labeled, load(self._load_unlabeled, UNLABELED, later, count, len(self._unlabeled)), problems)

    def _load_labeled(self, draw: Draw) -> Labeled:
        picture = self._viewer.open(self._labeled[draw.position], for_students=True)
        view = self._viewer.augmented(picture, draw.size, self._cfg.INPUT.LABELED_COLOR, draw.rng)
        return Labeled(view, self._targets([(draw.position, view.placement)]))

    def _load_stand_in(self, draw: Draw) -> Labeled:
        """A labeled image, augmented as an unlabeled one would be."""
        picture = self._viewer.open(self._labeled[draw.position], for_students=True)
        view, sources = self._mixed(picture, self._labeled, draw)
        return Labeled(view, self._targets(sources))

    def _load_unlabeled(self, draw: Draw) -> Unlabeled:
        viewer = self._viewer
        picture = viewer.open(self._unlabeled[draw.position], for_students=True)
        for_teachers = (
            viewer.varied(picture, draw.visit) if self._cfg.INPUT.VARY_TEACHER_VIEW else viewer.plain(picture)
        )
        return Unlabeled(draw.position, for_teachers, *self._mixed(picture, self._unlabeled, draw))

    def _targets(self, sources: Sources) -> np.ndarray:
        def rows(position: int) -> np.ndarray:
            boxes = self._labeled[position]["annotations"]
            return np.reshape([[*box["bbox"], -1 if box["iscrowd"] else box["category_id"]] for box in boxes], (-1, 5))

        return np.concatenate([placement.to_view(rows(position)) for position, placement in sources])

    def _mixed(self, picture: Picture, records: Records, draw: Draw) -> tuple[View, Sources]:
        """A student's view, which may be blended with another of the records that is upright or wide like it."""
        color, rng = self._cfg.INPUT.UNLABELED_COLOR, draw.rng
        view = self._viewer.augmented(picture, draw.size, color, rng)
        sources = [(draw.position, view.placement)]
        tries = 4 if rng.random() < self._cfg.INPUT.MIXUP else 0
        for position in rng.integers(len(records), size=tries).tolist():
            try:
                partner = self._viewer.open(records[position], for_students=True)
            except UnreadableImage:
                continue
            if (partner.size[0] > partner.size[1]) == (view.pixels.shape[0] > view.pixels.shape[1]):
                other = self._viewer.augmented(partner, draw.size, color, rng)
                return View.of(blend(view.pixels, other.pixels), view.placement), [
                    *sources,
                    (position, other.placement),
                ]
        return view, sources


class PlainBatches(Dataset[list[View | UnreadableImage]]):
    """Indexed by a list of positions: those images' plain views, or why one cannot be read."""

    def __init__(self, cfg: CfgNode, records: Records) -> None:
        self._viewer, self._records = Viewer(cfg), records

    def __getitem__(self, positions: Sequence[int]) -> list[View | UnreadableImage]:
        views: list[View | UnreadableImage] = []
        for position in positions:
            try:
                views.append(self._viewer.plain(self._viewer.open(self._records[position])))
            except UnreadableImage as error:
                views.append(error)
        return views


def prefetch(
    batches: Dataset[T], indices: Sequence[Any], workers: int, pin: bool = False
) -> abc.Generator[T, None, None]:
    """`batches[index]` for each index in turn, made ahead by forked workers. Closing the iterator ends them."""
    yield from DataLoader(
        batches,
        sampler=indices,
        batch_size=None,
        collate_fn=lambda batch: batch,
        num_workers=workers,
        pin_memory=pin,
        worker_init_fn=prepare_worker,
        multiprocessing_context="fork" if workers else None,
    )


def prepare_worker(_: int) -> None:
    """A signal to the whole job must not kill the workers before the trainer has saved."""
    cv2.setNumThreads(0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
