"""Data to time on."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

SHAPES = [(320, 240), (320, 213), (240, 320), (320, 180), (320, 320), (213, 320)]


def write_photos(folder: Path, count: int, scale: float, classes: int, boxes: int) -> Path:
    """Smooth noise of mixed shapes, with boxes at random. Returns the COCO JSON."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    images: list[dict] = []
    annotations: list[dict] = []
    for i in range(count):
        width, height = (round(side * scale) for side in SHAPES[i % len(SHAPES)])
        noise = rng.integers(256, size=(height // 16, width // 16, 3), dtype=np.uint8)
        Image.fromarray(noise).resize((width, height)).save(folder / f"{i}.jpg", quality=90)
        images.append({"id": i, "file_name": f"{i}.jpg", "width": width, "height": height})
        for box in rng.uniform([0, 0, 0.05, 0.05], 0.5, (boxes, 4)) * [width, height, width, height]:
            about = {"image_id": i, "category_id": int(rng.integers(classes)) + 1, "iscrowd": 0}
            annotations.append({"id": len(annotations) + 1, "bbox": box.tolist(), **about})
    return write_coco(folder / "labels.json", images, annotations, classes)


def write_coco(path: Path, images: list[dict], annotations: list[dict], classes: int) -> Path:
    categories = [{"id": i + 1, "name": f"class {i + 1}"} for i in range(classes)]
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return path


def link_images(data: Path, folder: Path, count: int) -> Path:
    folder.mkdir()
    for i, image in enumerate(json.loads(data.read_text())["images"][:count]):
        (folder / f"{i}.jpg").symlink_to(data.parent / image["file_name"])
    return folder


def write_large_annotations(folder: Path) -> Path:
    """As many images, boxes and bytes as train2017's file has. The images are copies of one, each marked apart."""
    folder.mkdir()
    Image.new("RGB", (160, 120)).save(folder / "0.jpg")
    pixels, rng = (folder / "0.jpg").read_bytes(), np.random.default_rng(0)
    images = [{"id": i, "file_name": f"{i}.jpg", "width": 160, "height": 120} for i in range(118_000)]
    for i in range(len(images)):
        (folder / f"{i}.jpg").write_bytes(pixels + str(i).encode().ljust(i % 3000))
    outline = [rng.uniform(100, 400, 50).round(2).tolist()]
    annotations = [
        {
            "id": i + 1,
            "image_id": i * 7919 % len(images),
            "category_id": i % 80 + 1,
            "bbox": box,
            "area": box[2] * box[3],
        }
        | {"iscrowd": 0, "segmentation": outline}
        for i, box in enumerate(rng.uniform(5, 60, (860_000, 4)).round(2).tolist())
    ]
    return write_coco(folder / "labels.json", images, annotations, 80)
