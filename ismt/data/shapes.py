"""Generated pictures of circles, squares and triangles, so that a first run needs no download."""

import hashlib
import json
import os
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

CLASSES = ("circle", "square", "triangle")
IMAGES = {"labeled": 40, "unlabeled": 300, "test": 100}
SIDE = 96
OBJECTS = (1, 3)
OBJECT_SIDES = (20, 48)
NOISE = 8.0


def shapes_file(split: str) -> Path:
    """The split's COCO JSON in the user's cache, drawn on first use."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "ismt"
    # Named after this file's content, so that a changed generator never meets old pictures.
    folder = cache / f"shapes-{hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]}"
    if not folder.is_dir():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            draft = Path(scratch) / "shapes"
            for seed, name in enumerate(IMAGES):
                _write_split(draft, name, np.random.RandomState(seed))
            try:
                draft.rename(folder)
            except OSError:
                if not folder.is_dir():  # Otherwise another process was first, with the same pictures.
                    raise
    return folder / f"{split}.json"


def _write_split(folder: Path, split: str, random: np.random.RandomState) -> None:
    (folder / split).mkdir(parents=True)
    images: list[dict] = []
    annotations: list[dict] = []
    for image_id in range(1, IMAGES[split] + 1):
        picture, objects = _draw(random)
        name = f"{split}/{image_id:04d}.png"
        picture.save(folder / name, compress_level=1)
        images.append({"id": image_id, "file_name": name, "width": SIDE, "height": SIDE})
        for entry in objects if split != "unlabeled" else ():
            annotations.append({"id": len(annotations) + 1, "image_id": image_id, **entry})
    categories = [{"id": number, "name": name} for number, name in enumerate(CLASSES, 1)]
    content = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (folder / f"{split}.json").write_text(json.dumps(content))


def _draw(random: np.random.RandomState) -> tuple[Image.Image, list[dict]]:
    picture = Image.new("RGB", (SIDE, SIDE), tuple(random.randint(20, 100, 3).tolist()))
    pen = ImageDraw.Draw(picture)
    objects = []
    for x, y, side in _places(random):
        kind, colour = random.randint(len(CLASSES)), tuple(random.randint(110, 256, 3).tolist())
        right, bottom = x + side - 1, y + side - 1
        if CLASSES[kind] == "circle":
            pen.ellipse((x, y, right, bottom), colour)
        elif CLASSES[kind] == "square":
            pen.rectangle((x, y, right, bottom), colour)
        else:
            pen.polygon([(x, bottom), (right, bottom), ((x + right) // 2, y)], colour)
        objects.append({"category_id": kind + 1, "bbox": [x, y, side, side], "area": side * side, "iscrowd": 0})
    noisy = np.asarray(picture) + random.normal(0, NOISE, (SIDE, SIDE, 3))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), objects


def _places(random: np.random.RandomState) -> list[tuple[int, int, int]]:
    """Squares (x, y, side) that do not overlap."""
    wanted = random.randint(OBJECTS[0], OBJECTS[1] + 1)
    places: list[tuple[int, int, int]] = []
    for _ in range(50):
        side = random.randint(OBJECT_SIDES[0], OBJECT_SIDES[1] + 1)
        x, y = random.randint(0, SIDE - side + 1, 2).tolist()
        if all(x >= u + s or u >= x + side or y >= v + s or v >= y + side for u, v, s in places):
            places.append((x, y, side))
        if len(places) == wanted:
            break
    return places
