"""Colour augmentation of RGB uint8 images, at the strengths that Unbiased Teacher uses."""

import cv2
import numpy as np
from numpy.random import Generator


def recolor(image: np.ndarray, kind: str, rng: Generator) -> np.ndarray:
    if kind == "none" or (kind == "half_strong" and rng.random() < 0.5):
        return image
    if rng.random() < 0.8:
        image = jitter(image, rng)
    if kind == "jitter":
        return image
    if rng.random() < 0.2:
        image = grey(image)
    if rng.random() < 0.5:
        image = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.1, 2.0))
    for chance, least_area, aspect in ((0.7, 0.05, 3.3), (0.5, 0.02, 6.0), (0.3, 0.02, 8.0)):
        if rng.random() < chance:
            image = erase(image, rng.uniform(least_area, 0.2), aspect ** rng.uniform(-1, 1), rng)
    return image


def jitter(image: np.ndarray, rng: Generator) -> np.ndarray:
    """Brightness, contrast and saturation by up to 40%, and hue by up to a tenth of a turn."""
    brightness, contrast, saturation = rng.uniform(0.6, 1.4, 3)
    levels = brightness * (contrast * np.arange(256) + (1 - contrast) * np.mean(cv2.mean(image)[:3]))
    image = cv2.LUT(image, levels.clip(0, 255).astype(np.uint8))
    image = cv2.addWeighted(image, saturation, grey(image), 1 - saturation, 0)
    hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL)
    hsv[..., 0] += np.uint8(rng.integers(-25, 26) % 256)
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL)


def grey(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


def erase(image: np.ndarray, area: float, aspect: float, rng: Generator) -> np.ndarray:
    """Fill a rectangle of this share of the image with noise."""
    height, width = image.shape[:2]
    rows = min(height, round((area * height * width * aspect) ** 0.5))
    columns = min(width, round((area * height * width / aspect) ** 0.5))
    top, left = rng.integers(height - rows + 1), rng.integers(width - columns + 1)
    image = image.copy()
    image[top : top + rows, left : left + columns] = rng.integers(256, size=(rows, columns, 3), dtype=np.uint8)
    return image
