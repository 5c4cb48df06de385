"""Drawing detections on their image."""

import colorsys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ismt.data.images import read_image

# A larger photo is shrunk by a whole factor, to no less than this short side: a picture is for looking at.
SHORT_SIDE = 720
# Pillow's own font has only Latin letters. The first of these comes with Detectron2, and lacks East Asian scripts.
FONTS = (f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "Arial Unicode.ttf")
NO_SUCH_CHARACTER = "\uffff"


def draw(file: str, boxes: np.ndarray, classes: Sequence[str], ids: Sequence[int]) -> Image.Image:
    """An image with its (n, 6) detections, the best on top."""
    pixels, (height, width) = read_image(file, SHORT_SIDE)
    picture = Image.fromarray(pixels)
    if (factor := min(picture.size) // SHORT_SIDE) > 1:
        picture = picture.reduce(factor)
    size = max(10, min(picture.size) // 40)
    pen = ImageDraw.Draw(picture)
    corners = boxes[:, :4] * ([picture.width / width, picture.height / height] * 2)
    for box, (score, label) in zip(corners.round().astype(int)[::-1].tolist(), boxes[::-1, 4:].tolist(), strict=True):
        index = int(label)
        pen.rectangle(box, outline=_color(index), width=max(1, size // 6))
        tag = _tag(classes[index], ids[index], round(score * 100), _color(index), size)
        picture.paste(tag, (max(0, min(box[0], picture.width - tag.width)), max(0, box[1] - tag.height)))
    return picture


def save(picture: Image.Image, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, "JPEG", quality=85)


def _color(index: int) -> tuple[int, ...]:
    """Light enough for black text. Steps of the golden ratio keep neighbouring classes' hues apart."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb((0.3 + index * 0.618) % 1, 0.65, 1))


@lru_cache(maxsize=4096)
def _tag(name: str, category_id: int, percent: int, color: tuple[int, ...], size: int) -> Image.Image:
    """A class that no font here can spell is shown by its id."""
    spelling = _font_for(name)
    text, font = f"{name if spelling else f'#{category_id}'} {percent}%", _font(spelling or FONTS[0], size)
    tag = Image.new("RGB", (round(font.getlength(text)) + 4, sum(font.getmetrics())), color)
    ImageDraw.Draw(tag).text((2, 0), text, "black", font)
    return tag


@cache
def _font_for(text: str) -> str | None:
    for file in FONTS:
        with suppress(OSError):  # not installed
            font = _font(file, 16)
            if bytes(font.getmask(NO_SUCH_CHARACTER)) not in (bytes(font.getmask(letter)) for letter in text):
                return file
    return None


_font = cache(ImageFont.truetype)
