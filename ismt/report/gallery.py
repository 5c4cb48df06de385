"""The same unlabeled images' pseudo labels over time, as in the paper's Figure 6."""

import base64
import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from ismt.data.images import UnreadableImage, read_image
from ismt.report.run import Run

MAX_IMAGES = 6
MAX_FRAMES = 4
PICTURE_SIDE = 480

Labels = list[list[float]]  # x0, y0, x1, y1, score, class index


@dataclass
class Strip:
    """One image, and its labels at a few steps."""

    name: str
    frames: dict[int, Labels]
    picture: str  # A data URL, empty if the image can no longer be read.
    width: float  # Of the original, in whose pixels the labels are.
    height: float


def strips(run: Run) -> list[Strip]:
    by_image: dict[str, dict[int, dict]] = {}
    for record in run.label_history:
        by_image.setdefault(record["key"], {})[record["iteration"]] = record
    return [_strip(records) for records in list(by_image.values())[:MAX_IMAGES]]


def _strip(records: dict[int, dict]) -> Strip:
    steps = sorted(records)
    shown = np.linspace(0, len(steps) - 1, MAX_FRAMES).round().astype(int)
    frames = {steps[index]: records[steps[index]]["labels"] for index in shown}
    last = records[steps[-1]]
    try:
        pixels, (height, width) = read_image(Path(last["file_name"]), short_side=PICTURE_SIDE)
    except UnreadableImage:
        boxes = [box for labels in frames.values() for box in labels]
        right, bottom = (max((box[side] for box in boxes), default=PICTURE_SIDE) for side in (2, 3))
        return Strip(last["name"], frames, "", right, bottom)
    return Strip(last["name"], frames, _data_url(pixels), width, height)


def _data_url(pixels: np.ndarray) -> str:
    picture = Image.fromarray(pixels)
    picture.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
    encoded = io.BytesIO()
    picture.save(encoded, "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
