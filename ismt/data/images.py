"""Finding image files and decoding them to upright RGB."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from ismt.errors import UserError

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp")
MAX_PIXELS = 250_000_000
MAX_BYTES = 2**30
# A file that marks a folder of pictures with boxes drawn on them, which must never be taken for photos.
DRAWN_MARK = ".ismt-pictures"

# Pillow's own limit is below the 200 megapixels of some phones.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

# Content decides the decoder, as downloaded files often have the wrong suffix.
_DECODERS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF")
_SYSTEM_FOLDERS = (".", "__MACOSX", "@eaDir")
# By EXIF orientation. From 5 on, width and height swap.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImage(UserError):
    """A file that is missing, damaged, too large or not an image."""


def read_image(path: str | Path, short_side: int | None = None) -> tuple[np.ndarray, tuple[int, int]]:
    """Upright RGB uint8 pixels (H, W, 3), and the full upright (height, width).

    With `short_side`, a much larger JPEG may be decoded at a reduced size, never below that.
    """
    with _opened(path) as image:
        orientation = _orientation(image)
        size = _upright_size(image, orientation)
        if short_side:
            image.draft(None, (short_side, short_side))
        rgb = to_rgb(image)
        return np.array(rgb.transpose(_TURNS[orientation]) if orientation in _TURNS else rgb), size


def image_size(path: str | Path) -> tuple[int, int]:
    """The upright (height, width), from the header alone."""
    with _opened(path) as image:
        return _upright_size(image, _orientation(image))


def list_images(folder: str | Path) -> tuple[list[Path], list[Path]]:
    """The images at any depth below `folder`, and the other files, each sorted. No file is opened."""
    images: list[Path] = []
    skipped: list[Path] = []
    for file in sorted(_walk(Path(folder)), key=str):
        (images if is_image(file.name) else skipped).append(file)
    return images, skipped


def is_image(name: str) -> bool:
    """Whether a bare file name is an image's. Hidden files, such as macOS's ._photo.jpg, are not."""
    return name.lower().endswith(SUFFIXES) and not name.startswith(".")


def _walk(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise UserError(f"{error.filename}: cannot list this folder: {error.strerror}")

    visited = set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(parent)
        if (real := here.resolve()) in visited or (DRAWN_MARK in files and here != folder):
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(_SYSTEM_FOLDERS))
        yield from (here / name for name in files)


@contextmanager
def _opened(path: str | Path) -> Iterator[Image.Image]:
    try:
        size = Path(path).stat().st_size
        if not 0 < size <= MAX_BYTES:
            raise ValueError(f"the file is over the limit of {MAX_BYTES >> 20} MiB" if size else "the file is empty")
        with Image.open(path, formats=_DECODERS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise UnreadableImage(f"{path}: the image is over the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except UnidentifiedImageError:
        raise UnreadableImage(f"{path}: not a JPEG, PNG, WebP, TIFF or BMP image") from None
    except MemoryError:
        raise
    except Exception as error:  # Damaged files make the decoders raise errors of nearly every type.
        raise UnreadableImage(f"{path}: {getattr(error, 'strerror', None) or error}") from error


def _orientation(image: Image.Image) -> int:
    """Not from `getexif`, which decodes a whole PNG. TIFF has no such entry: Pillow turns it itself."""
    if "exif" in image.info:
        with suppress(Exception):  # Damaged EXIF data does not spoil the pixels.
            exif = Image.Exif()
            exif.load(image.info["exif"])
            return int(exif[ExifTags.Base.Orientation])
    return 1


def _upright_size(image: Image.Image, orientation: int) -> tuple[int, int]:
    return (image.width, image.height) if 5 <= orientation <= 8 else (image.height, image.width)


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Sensors often store 8 or 12 bits in a 16-bit file, which would be black on the full scale."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    peak = float(values.max())
    scales = (1, 255, 4095, 65535) if image.mode == "F" else (255, 4095, 65535)
    white = next((scale for scale in scales if peak <= scale), peak)
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
