"""Views of an image: plain or varied for teachers, augmented for students, and where boxes go."""

from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import transforms as T
from numpy.random import Generator
from torch import Tensor

from ismt.data.color import recolor
from ismt.data.images import UnreadableImage, read_image

TEACHER_VIEWS = ((True, 1.0), (False, 1.15), (True, 0.85), (False, 1.0))  # flipped, zoom


class Placement(NamedTuple):
    """Where the original lies in a view: view point = original point × scale + shift. A flip is a negative scale."""

    scale: np.ndarray  # x, y
    shift: np.ndarray
    original_size: tuple[int, int]  # height, width
    view_size: tuple[int, int]

    def to_view(self, rows: np.ndarray) -> np.ndarray:
        """Rows that begin with a box, moved into the view. Those that a crop leaves almost nothing of are dropped."""
        whole = ordered(rows[:, :4].reshape(-1, 2, 2) * self.scale + self.shift)
        return visible(rows, whole, self.view_size, least_share=0.1)

    def to_original(self, rows: np.ndarray) -> np.ndarray:
        whole = ordered((rows[:, :4].reshape(-1, 2, 2) - self.shift) / self.scale)
        return visible(rows, whole, self.original_size, least_share=0)


def ordered(corners: np.ndarray) -> np.ndarray:
    return np.sort(corners, axis=1).astype(np.float32)


def visible(rows: np.ndarray, corners: np.ndarray, size: tuple[int, int], least_share: float) -> np.ndarray:
    clipped = corners.clip(0, size[::-1])
    sides = clipped[:, 1] - clipped[:, 0]
    kept = (sides > 0.01).all(1) & (sides.prod(1) >= least_share * (corners[:, 1] - corners[:, 0]).prod(1))
    return np.hstack([clipped.reshape(-1, 4), rows[:, 4:]], dtype=np.float32)[kept]


class View(NamedTuple):
    """The image is a tensor, because loader workers hand those over in shared memory, and arrays through a pipe."""

    tensor: Tensor  # (3, H, W) uint8 in INPUT.FORMAT
    placement: Placement

    @classmethod
    def of(cls, pixels: np.ndarray, placement: Placement) -> "View":
        return cls(torch.from_numpy(pixels).permute(2, 0, 1), placement)

    @property
    def pixels(self) -> np.ndarray:
        return self.tensor.permute(1, 2, 0).numpy()


class Picture(NamedTuple):
    """A decoded image, perhaps at a fraction of its full size."""

    pixels: np.ndarray
    size: tuple[int, int]


class Viewer:
    def __init__(self, cfg: CfgNode) -> None:
        self._input = cfg.INPUT

    def open(self, record: dict[str, Any], *, for_students: bool = False) -> Picture:
        """Decode a record's image, no larger than its views need."""
        # From twice the test size, a resize gives nearly the pixels that it gives from the whole image.
        needed = 2 * self._input.MIN_SIZE_TEST
        if for_students:
            needed = max(needed, round(max(self._input.MIN_SIZE_TRAIN) * self._input.SCALE_JITTER[1]))
        whole = not self._input.MIN_SIZE_TEST or (for_students and self._input.CROP.ENABLED)
        picture = Picture(*read_image(record["file_name"], None if whole else needed))
        if "annotations" in record and (stated := (record["height"], record["width"])) != picture.size:
            raise UnreadableImage(
                f"{record['file_name']} is {picture.size[1]}x{picture.size[0]}, "
                f"but its labels are for {stated[1]}x{stated[0]}."
            )
        return picture

    def plain(self, picture: Picture) -> View:
        """The unflipped image at test size."""
        return self._view(picture, self._test_resize(zoom=1))

    def varied(self, picture: Picture, visit: int) -> View:
        """The teachers' view at an image's first, second and later visits after the plain one."""
        flipped, zoom = TEACHER_VIEWS[visit % len(TEACHER_VIEWS)]
        return self._view(picture, self._test_resize(zoom) + self._flips(float(flipped)))

    def _test_resize(self, zoom: float) -> list[T.Augmentation]:
        size, max_size = round(zoom * self._input.MIN_SIZE_TEST), round(zoom * self._input.MAX_SIZE_TEST)
        return [ZoomedResize(size, max_size)] if size else []

    def training_size(self, rng: Generator) -> int:
        sizes = self._input.MIN_SIZE_TRAIN
        ranged = self._input.MIN_SIZE_TRAIN_SAMPLING == "range"
        return int(rng.integers(min(sizes), max(sizes) + 1) if ranged else rng.choice(sizes))

    def augmented(self, picture: Picture, size: int, color: str, rng: Generator) -> View:
        np.random.seed(rng.integers(2**32))  # stock augmentations draw from the global generator
        settings, steps = self._input, []
        if settings.CROP.ENABLED:
            steps.append(T.RandomCrop(settings.CROP.TYPE, settings.CROP.SIZE))
        steps.append(ZoomedResize(size, settings.MAX_SIZE_TRAIN, np.exp(rng.uniform(*np.log(settings.SCALE_JITTER)))))
        return self._view(picture, steps + self._flips(0.5), color, rng)

    def _flips(self, chance: float) -> list[T.Augmentation]:
        axis = self._input.RANDOM_FLIP
        return (
            [] if axis == "none" else [T.RandomFlip(chance, horizontal=axis != "vertical", vertical=axis == "vertical")]
        )

    def _view(self, picture: Picture, steps: list[T.Augmentation], color: str = "none", rng: Any = None) -> View:
        image = T.AugInput(picture.pixels)
        transform = T.AugmentationList(steps)(image)
        origin, corner = transform.apply_coords(np.array([[0, 0], picture.pixels.shape[1::-1]], float))
        pixels = recolor(np.ascontiguousarray(image.image), color, rng)
        pixels = np.require(pixels[..., ::-1] if self._input.FORMAT == "BGR" else pixels, requirements=["C", "W"])
        scale = (corner - origin) / picture.size[::-1]
        return View.of(pixels, Placement(scale, origin, picture.size, (pixels.shape[0], pixels.shape[1])))


class ZoomedResize(T.ResizeShortestEdge):
    """The usual resize times a zoom. Whatever outgrows the usual size is cropped away at random."""

    def __init__(self, size: int, max_size: int, zoom: float = 1) -> None:
        super().__init__(size, max_size, "choice")
        self.zoom = zoom

    def get_transform(self, image: np.ndarray) -> T.Transform:
        usual = super().get_transform(image)
        height, width = (max(1, round(side * self.zoom)) for side in (usual.new_h, usual.new_w))
        resize = T.ResizeTransform(usual.h, usual.w, height, width, usual.interp)
        if self.zoom <= 1:
            return resize
        window = np.maximum([usual.new_w, usual.new_h], 1)
        return T.TransformList([resize, T.CropTransform(*np.random.randint([width, height] - window + 1), *window)])


def blend(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Mixup: the mean of two images, aligned at the top left. Where only one reaches, the other is grey."""
    total = np.zeros(np.maximum(first.shape, second.shape), np.uint16) + 256
    for image in (first, second):
        total[: image.shape[0], : image.shape[1]] += image.astype(np.uint16) - 128
    return (total // 2).astype(np.uint8)
