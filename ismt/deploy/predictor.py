"""Detecting objects with a trained model, from Python. See docs/deploy.md."""

from collections.abc import Iterable, Iterator
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from ismt.data.images import to_rgb
from ismt.data.views import Picture, Viewer
from ismt.deploy.inference import choose_device, detect_views
from ismt.deploy.trained import TrainedModel
from ismt.errors import UserError
from ismt.modeling.meta_arch import InteractiveRCNN
from ismt.modeling.weights import load_weights

AnyImage = str | PathLike[str] | Image.Image | np.ndarray


class Detection(NamedTuple):
    name: str
    score: float
    box: tuple[float, float, float, float]  # x0, y0, x1, y1, in the upright image's pixels
    category_id: int  # as in the labeled set


class Predictor:
    """A run's detector. It takes paths, PIL images, and (H, W, 3) uint8 arrays in RGB order.

    `run` is a run's folder or a model file. Detections score `threshold` or more, which is by default the value
    that did best on the run's test images. `fp32` turns mixed precision off.
    """

    def __init__(
        self, run: str | Path, threshold: float | None = None, device: str = "auto", fp32: bool = False
    ) -> None:
        if threshold is not None and not 0 <= threshold <= 1:
            raise UserError(f"The threshold is a score from 0 to 1, not {threshold}.")
        place = choose_device(device)
        self.trained = TrainedModel(run)
        self._threshold = self.trained.threshold if threshold is None else threshold
        cfg = self.trained.cfg.clone()
        # Only the tested teacher is built.
        cfg.ISMT.HEADS, cfg.ISMT.EMA_WHOLE_MODEL = cfg.ISMT.HEADS[:1], False
        # The model keeps scores above its setting, so one equal to the threshold needs the next number down.
        cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST = float(np.nextafter(np.float32(self._threshold), np.float32(-1)))
        # The training machine's 16-bit format may be slow on this one.
        cfg.MODEL.PRECISION = "fp32" if fp32 or cfg.MODEL.PRECISION == "fp32" else "auto"
        self.model = InteractiveRCNN(cfg)
        load_weights(self.model, cfg, self.trained.checkpoint, to_train=False)
        self.model.to(place).eval()
        self._viewer = Viewer(cfg)

    @property
    def classes(self) -> list[str]:
        return self.trained.classes

    @property
    def threshold(self) -> float:
        return self._threshold

    def __call__(self, image: AnyImage) -> list[Detection]:
        """One image's detections, best first."""
        return next(self.each([image]))

    def each(self, images: Iterable[AnyImage]) -> Iterator[list[Detection]]:
        """Each image's detections in turn. They are computed in batches, which is faster than one by one."""
        if isinstance(images, str | PathLike):
            raise UserError(f"Predictor.each takes several images, such as Path({str(images)!r}).glob('*.jpg').")
        views = (self._viewer.plain(self._open(image)) for image in images)
        ids = self.trained.category_ids
        while batch := list(islice(views, self.trained.cfg.TEST.IMS_PER_BATCH)):
            for found in detect_views(self.model, batch):
                yield [
                    Detection(self.classes[int(label)], score, (x0, y0, x1, y1), ids[int(label)])
                    for x0, y0, x1, y1, score, label in found.per_teacher[0].tolist()
                ]

    def _open(self, image: AnyImage) -> Picture:
        if isinstance(image, str | PathLike):
            return self._viewer.open({"file_name": Path(image).expanduser()})
        if isinstance(image, Image.Image):
            image = np.array(to_rgb(ImageOps.exif_transpose(image)))
        if not isinstance(image, np.ndarray):
            raise UserError(f"An image is a path, a PIL image or an array, not a {type(image).__name__}.")
        if image.dtype != np.uint8 or image.shape[2:] != (3,) or not image.size:
            raise UserError(f"An image array must be (H, W, 3) uint8 RGB, not {image.shape} {image.dtype}.")
        return Picture(image, (image.shape[0], image.shape[1]))
