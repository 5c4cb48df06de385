"""Keeps the memory: fuses each step's detections into it, and says which labels to teach."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from detectron2.config import CfgNode

from ismt.pseudo_labels.fusion import FUSIONS, NO_LABELS, consensus, union
from ismt.pseudo_labels.memory import Entry, Memory
from ismt.pseudo_labels.selection import ScoreHistogram, Selection, labels_and_doubts, select


class Curator:
    """Changes are held back until `commit`, so that a step that fails leaves no trace."""

    def __init__(self, cfg: CfgNode, memory: Memory, labeled_boxes_per_image: np.ndarray) -> None:
        self.memory = memory
        self._fusion, self._iou = FUSIONS[cfg.ISMT.FUSION], cfg.ISMT.FUSION_IOU
        # Averages and doubts need the weak sightings too. NMS does not: a weak box never suppresses a strong one.
        needs_weak = cfg.ISMT.FUSION == "average" or cfg.ISMT.CONSENSUS or cfg.ISMT.TEACH_DOUBTS
        least = min(cfg.ISMT.SCORE_THRESHOLD, cfg.ISMT.EMPTY_BELOW or 1)
        self._floor = least / (4 if needs_weak else 1)
        self._wanted = cfg.ISMT.BOX_RATE * labeled_boxes_per_image if cfg.ISMT.BOX_RATE else None
        self._teachers, self._consensus = len(cfg.ISMT.HEADS), cfg.ISMT.CONSENSUS
        self._empty_below = cfg.ISMT.EMPTY_BELOW
        self._scores = ScoreHistogram(len(self._voices(None)), len(labeled_boxes_per_image), cfg.ISMT.SCORE_THRESHOLD)
        if saved := memory.fact("scores"):
            self._scores.counts, self._scores.images = np.array(saved["counts"]), saved["images"]
        self._thresholds = np.full(self._scores.counts.shape[:2], cfg.ISMT.SCORE_THRESHOLD)
        self._pending: dict[str, Entry] = {}
        self._heard: dict[str, Sequence[np.ndarray]] = {}  # the voices of the pending entries
        self.commit()

    def fuse(self, sighting: Entry) -> None:
        """Fuse each teacher's detections with its own history of the image."""
        labels = [self._strong(found) for found in sighting.labels]
        if (stored := self._stored(sighting.key)) is not None:
            labels = [self._strong(self._fusion(*pair, self._iou)) for pair in zip(stored, labels, strict=True)]
        self._pending[sighting.key] = sighting._replace(labels=labels)
        self._heard[sighting.key] = self._voices(labels)

    def labels(self, key: str) -> list[np.ndarray]:
        """Each voice's labels of an image that pass the thresholds."""
        return self.labels_and_doubts(key).labels

    def labels_and_doubts(self, key: str) -> Selection:
        """Those that pass and those that fail, from one reading. An image that no teacher has seen is not empty."""
        stored = self._stored(key)
        heard = self._heard.get(key) or self._voices(stored)
        return labels_and_doubts(heard, self._thresholds, self._empty_below if stored else 0)

    def opinions(self, key: str) -> list[np.ndarray]:
        """What would pass of each teacher's own labels, were there no consensus."""
        stored = self._stored(key) or [NO_LABELS] * self._teachers
        return select(stored, np.broadcast_to(self._thresholds, (len(stored), self._thresholds.shape[1])))

    def commit(self) -> None:
        self.memory.write(self._pending.values())
        if self._wanted is not None:
            self._scores.add(list(self._heard.values()), self._empty_below)
            self._thresholds = self._scores.thresholds(self._wanted)
        self.discard()

    def discard(self) -> None:
        self._pending.clear()
        self._heard.clear()

    def save(self, path: Path) -> None:
        """Write a snapshot, with all that a resumed run or an export needs beside the labels."""
        self.memory.set_facts(thresholds=self._thresholds.tolist(), empty_below=self._empty_below)
        self.memory.set_facts(iou=self._iou, consensus=self._consensus)
        if self._wanted is not None:
            self.memory.set_facts(scores={"counts": self._scores.counts.tolist(), "images": self._scores.images})
        self.memory.save(path)

    def _stored(self, key: str) -> Sequence[np.ndarray] | None:
        return self._pending[key].labels if key in self._pending else self.memory.read(key)

    def _voices(self, per_teacher: Sequence[np.ndarray] | None) -> Sequence[np.ndarray]:
        return voices(per_teacher or [NO_LABELS] * self._teachers, self._consensus, self._iou)

    def _strong(self, labels: np.ndarray) -> np.ndarray:
        return labels[labels[:, 4] > self._floor]


def voices(per_teacher: Sequence[np.ndarray], as_one: bool, iou: float) -> Sequence[np.ndarray]:
    """The sets of labels that are taught: each teacher's, or their consensus alone."""
    return [consensus(per_teacher, iou)] if as_one else per_teacher


def selected_labels(snapshot: Memory) -> Iterator[tuple[Entry, np.ndarray]]:
    """Each image of a snapshot, with the union of its voices' labels that pass the run's thresholds."""
    thresholds, iou, as_one = np.array(snapshot.fact("thresholds")), snapshot.fact("iou"), snapshot.fact("consensus")
    empty_below = snapshot.fact("empty_below") or 0
    for entry in snapshot:
        yield entry, union(labels_and_doubts(voices(entry.labels, as_one, iou), thresholds, empty_below).labels, iou)
