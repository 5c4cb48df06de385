"""What every reader returns: records with clean boxes, and the problems met on the way."""

import hashlib
import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from detectron2.structures import BoxMode

from ismt.data.images import UnreadableImage, image_size
from ismt.errors import UserError

# A Detectron2 dataset dict. docs/data.md lists the keys.
Record = dict[str, Any]

_EXAMPLES = 5
# Rounding in an annotation file moves a box this far, in pixels, past the border. It is clipped without a report.
_ROUNDING = 1.0


class Request(NamedTuple):
    """How to read a set: with its labels or without, and in which other folders its images may be."""

    labels: bool = True
    roots: tuple[Path, ...] = ()


class Box(msgspec.Struct, frozen=True, gc=False):
    """A box as its file gives it, in pixels. `id` is what a report calls it."""

    id: object
    category: int
    corners: tuple[float, float, float, float]
    iscrowd: bool = False
    difficult: bool = False
    area: float | None = None


class Problem(NamedTuple):
    """`kind` is the same for problems that a log should count together; `where` names the file."""

    kind: str
    where: str
    fatal: bool = False


@dataclass
class Dataset:
    """One split of one dataset, in the order of its annotation file."""

    source: str
    format: str
    classes: list[str] = field(default_factory=list)
    category_ids: list[int] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    # Boxes that were left out, by class index.
    dropped: Counter[int] = field(default_factory=Counter)
    # Images that count as background only because they have no label file.
    unannotated: set[str] = field(default_factory=set)

    def add(
        self,
        name: str,
        file_name: str | Path,
        boxes: Iterable[Box] | None = None,
        size: tuple[int, int] | None = None,
        image_id: int | str | None = None,
    ) -> None:
        """Append an image. A labeled one whose (height, width) is neither stated nor readable gets no size."""
        name = name.encode(errors="backslashreplace").decode()  # File names need not be valid UTF-8.
        record: Record = {"file_name": str(file_name), "name": name}
        record["image_id"] = stable_number(name) if image_id is None else image_id
        if boxes is not None:
            size = size or measure(file_name)
            record["annotations"] = [kept for box in boxes if (kept := self._clean(box, name, size))]
        if size:
            record["height"], record["width"] = size
        self.records.append(record)

    def report(self, kind: str, where: object, *, fatal: bool = False) -> None:
        self.problems.append(Problem(kind, str(where), fatal))

    def box_counts(self) -> Counter[int]:
        """The boxes kept, by class index."""
        return Counter(box["category_id"] for record in self.records for box in record.get("annotations", ()))

    def _clean(self, box: Box, name: str, size: tuple[int, int] | None) -> dict[str, Any] | None:
        height, width = size or (math.inf, math.inf)
        x0, y0, x1, y1 = box.corners
        if not (0 <= x0 < x1 <= width and 0 <= y0 < y1 <= height):
            where = f"box {box.id} of {name}"
            overhang = max(-x0, -y0, x1 - width, y1 - height)
            finite = math.isfinite(x0 + y0 + x1 + y1)
            x0, y0, x1, y1 = max(x0, 0.0), max(y0, 0.0), min(x1, float(width)), min(y1, float(height))
            if not (finite and x0 < x1 and y0 < y1):
                self.report("Boxes dropped for having no area inside the image", where)
                self.dropped[box.category] += 1
                return None
            if overhang > _ROUNDING:
                self.report("Boxes clipped to the image", where)
        return {
            "bbox": [x0, y0, x1, y1],
            "bbox_mode": BoxMode.XYXY_ABS,
            "category_id": box.category,
            "iscrowd": int(box.iscrowd),
            "difficult": int(box.difficult),
            "area": box.area if box.area and box.area > 0 else (x1 - x0) * (y1 - y0),
        }


def measure(file_name: str | Path) -> tuple[int, int] | None:
    """An image's (height, width), or None if it is unreadable, which `verify` reports where it matters."""
    try:
        return image_size(file_name)
    except UnreadableImage:
        return None


def stated_size(height: float | None, width: float | None) -> tuple[int, int] | None:
    """Tools leave the size out, or write 0, when they do not know it."""
    return (round(height), round(width)) if height and width and height > 0 and width > 0 else None


def stable_number(text: str) -> int:
    """A hash that is the same in every process, and small enough for JSON readers that use doubles."""
    return int(hashlib.sha256(text.encode()).hexdigest()[:13], 16)


def class_name(text: object) -> str:
    """One spelling for names that look the same."""
    return unicodedata.normalize("NFC", " ".join(str(text).split()))


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None


def read_lines(path: Path) -> list[str]:
    """The lines that are not blank, stripped."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def by_kind(problems: Iterable[Problem]) -> dict[str, list[str]]:
    places = defaultdict(list)
    for problem in problems:
        places[problem.kind].append(problem.where)
    return places


def summarize(problems: Iterable[Problem]) -> list[str]:
    """One sentence for each kind of problem, with its count and first cases."""
    return [
        f"{kind} ({len(places)}): {'; '.join(places[:_EXAMPLES])}{'; ...' if len(places) > _EXAMPLES else ''}"
        for kind, places in by_kind(problems).items()
    ]


def stop_if_fatal(problems: Iterable[Problem]) -> None:
    if sentences := summarize(problem for problem in problems if problem.fatal):
        raise UserError("\n".join(sentences))


def files_of(records: Iterable[Record]) -> list[str]:
    return [record["file_name"] for record in records]


def has_objects(record: Record) -> bool:
    return any(not box["iscrowd"] for box in record["annotations"])
