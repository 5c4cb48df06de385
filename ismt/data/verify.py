"""Checking records against their image files."""

import os
from collections.abc import Callable, Iterator, Sequence

from ismt.data.dataset import Problem, Record
from ismt.data.images import UnreadableImage, image_size

_MISSING = "Missing images (if they are elsewhere, give their folder as --image-root or DATASETS.IMAGE_ROOT)"
# Before training, a larger set has about this many of its headers read, evenly spread.
_HEADERS = 5000


def quick_problems(records: Sequence[Record]) -> Iterator[Problem]:
    """Every missing image, and what the headers of some thousands show."""
    stride = len(records) // _HEADERS + 1
    for position, record in enumerate(records):
        suspect = "width" not in record or not os.path.isfile(record["file_name"])  # noqa: PTH113
        if (suspect or position % stride == 0) and (problem := image_problem(record)):
            yield problem


def image_problem(record: Record, measure: Callable[[str], tuple[int, int]] = image_size) -> Problem | None:
    """What is wrong with a record's image. It is fatal if the image has labels."""
    file, labeled = record["file_name"], "annotations" in record
    if not os.path.isfile(file):  # noqa: PTH113
        return Problem(_MISSING, file, labeled)
    try:
        height, width = measure(file)
    except UnreadableImage as error:
        return Problem("Unreadable images", str(error), labeled)
    if not labeled or (height, width) == (record.get("height"), record.get("width")):
        return None
    where = f"{file} is {width}x{height}, but its labels are for {record.get('width')}x{record.get('height')}"
    if (width, height) == (record.get("height"), record.get("width")):
        where += " (the labelling tool may have ignored the photo's EXIF rotation)"
    return Problem("Images of another size than their labels state", where, fatal=True)
