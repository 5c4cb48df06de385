"""From the teachers' detections on every rank, through the memory on rank 0, to the students' lessons."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from itertools import zip_longest
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils.comm import get_rank, get_world_size, is_main_process

from ismt.data.loader import Unlabeled
from ismt.data.splits import Splits
from ismt.deploy.inference import Detected, detect_batches, detect_views, plan_batches, progress_bar
from ismt.engine.ranks import all_gather, on_main
from ismt.errors import UserError
from ismt.modeling.meta_arch import InteractiveRCNN, Lesson
from ismt.pseudo_labels.curator import Curator
from ismt.pseudo_labels.fusion import union
from ismt.pseudo_labels.memory import Entry, Memory
from ismt.pseudo_labels.quality import Quality
from ismt.pseudo_labels.selection import background_views, interact, top_score

logger = logging.getLogger(__name__)
Labels = dict[int, list[np.ndarray]]  # each teacher's or their consensus, by an image's position


class Material(NamedTuple):
    """What the memory gives a step."""

    labels: Labels
    doubts: Labels
    background: list[int]  # the positions whose views are taught although they have no labels


class PseudoLabeler:
    """Every rank calls the public methods together. Only rank 0 has a memory."""

    def __init__(
        self, cfg: CfgNode, model: InteractiveRCNN, splits: Splits, memory: Memory | None, boxes_per_image: np.ndarray
    ) -> None:
        self._cfg, self._model, self._splits = cfg, model, splits
        self._quality = Quality(splits.classes)
        self.box_counts: list[float] = []
        self._top_score = 0.0
        if memory is not None:
            self.curator = Curator(cfg, memory, boxes_per_image)

    def lessons(self, samples: Sequence[Unlabeled | None]) -> list[Lesson | None]:
        """A lesson for each view that has pseudo boxes or is taught as background. The others give no loss."""
        readable = [sample for sample in samples if sample is not None]
        sightings = []
        if self._cfg.ISMT.FUSION != "fixed":
            found = detect_views(self._model, [sample.for_teachers for sample in readable], to_label=True)
            sightings = [(sample.position, seen) for sample, seen in zip(readable, found, strict=True)]
        shares = all_gather((sightings, [[position for position, _ in sample.sources] for sample in readable]))
        material = on_main(partial(self._fuse, shares))
        return [sample and self._lesson(sample, material) for sample in samples]

    def _fuse(self, shares: list[tuple[list[tuple[int, Detected]], list[list[int]]]]) -> Material:
        for position, seen in (sighting for sightings, _ in shares for sighting in sightings):
            self._remember(position, seen)
            self._top_score = max(self._top_score, top_score(seen.per_teacher))
        # In the order in which they were dealt to the ranks.
        views = [sources for turn in zip_longest(*(of_rank for _, of_rank in shares)) for sources in turn if sources]
        keys = {i: self._splits.unlabeled[i]["key"] for sources in views for i in sources}
        selections = {i: self.curator.labels_and_doubts(key) for i, key in keys.items()}
        labels = {i: selection.labels for i, selection in selections.items()}
        doubts = {i: selection.doubts for i, selection in selections.items() if self._cfg.ISMT.TEACH_DOUBTS}
        empty = {i for i, selection in selections.items() if selection.empty}
        for position, *_ in views:
            hidden = self._splits.hidden
            self._quality.add(labels[position], hidden[position].get("annotations") if hidden else None)
            self._quality.compare(self.curator.opinions(keys[position]))
            self.box_counts.append(sum(map(len, labels[position])) / len(labels[position]))
        return Material(labels, doubts, background_views(views, labels, empty))

    def _remember(self, position: int, seen: Detected) -> None:
        record = self._splits.unlabeled[position]
        self.curator.fuse(
            Entry(record["key"], record["name"], record["file_name"], record["image_id"], *seen.size, seen.per_teacher)
        )

    def _lesson(self, sample: Unlabeled, material: Material) -> Lesson | None:
        labels, doubts, background = material

        def in_view(stored: Labels, choose: Callable[[list[np.ndarray]], np.ndarray]) -> np.ndarray:
            return np.concatenate([placement.to_view(choose(stored[i])) for i, placement in sample.sources])

        def for_students(stored: Labels) -> list[np.ndarray]:
            return interact([in_view(stored, itemgetter(k)) for k in range(len(stored[sample.position]))])

        for_rpn = in_view(labels, partial(union, iou=self._cfg.ISMT.FUSION_IOU))
        if not len(for_rpn) and sample.position not in background:
            return None
        for_rpn, *for_heads = (np.delete(rows, 4, axis=1) for rows in (for_rpn, *for_students(labels)))
        return Lesson(
            sample.view.tensor, for_rpn, for_heads if len(for_rpn) else (), for_students(doubts) if doubts else ()
        )

    def report(self, with_quality: bool) -> dict[str, float]:
        """On rank 0, figures for the images since the last report."""
        figures = {"pseudo_boxes_per_image": float(np.mean(self.box_counts))}
        if self._cfg.ISMT.FUSION != "fixed":
            figures["pseudo/top_score"] = self._top_score
        self.box_counts, self._top_score = [], 0.0
        return figures | (self._quality.report() if with_quality else {})

    def settle(self, keep: bool) -> None:
        """Store the labels fused since the last call, or forget them."""
        if is_main_process():
            self.curator.commit() if keep else self.curator.discard()

    def fill(self, digest: str, pause: Callable[[], None]) -> bool:
        """Label every image that the memory lacks, unless it is full for the images that `digest` stands for.

        `pause` is called between batches, when the memory can be saved. Returns whether there was anything to do.
        """
        if on_main(lambda: self.curator.memory.fact("filled_for") == digest):
            return False
        on_main(lambda: self.curator.memory.set_facts(filled_for=None))
        records, processes = self._splits.unlabeled, get_world_size()
        batches = on_main(self._missing_batches)
        batches += [[]] * (-len(batches) % processes)
        found = detect_batches(self._model, self._cfg, records, batches[get_rank() :: processes], to_label=True)
        done, unreadable = len(records) - sum(map(len, batches)), []
        quiet = not is_main_process()
        progress = progress_bar(desc="Filling the memory", total=len(records), initial=done, disable=quiet)
        with closing(found), progress:
            for results in found:
                for of_rank in all_gather(results):
                    for position, seen in of_rank.items():
                        if not isinstance(seen, Detected):
                            unreadable.append(seen)
                        elif is_main_process():
                            self._remember(position, seen)
                    self.settle(keep=True)
                    progress.update(len(of_rank))
                pause()
        if unreadable:
            logger.warning("Skipped %d unreadable unlabeled images, such as: %s", len(unreadable), unreadable[0])
        if len(unreadable) == len(records):
            raise UserError("None of the unlabeled images can be read.")
        on_main(lambda: self.curator.memory.set_facts(filled_for=digest))
        return True

    def _missing_batches(self) -> list[list[int]]:
        """The batches of a whole fill, less what is stored: a continued fill computes what an unbroken one does."""
        memory, records = self.curator.memory, self._splits.unlabeled
        keys = [record["key"] for record in records]
        memory.keep_only(set(keys))
        batches = (
            [i for i in batch if keys[i] not in memory] for batch in plan_batches(records, self._cfg.TEST.IMS_PER_BATCH)
        )
        return [batch for batch in batches if batch]
