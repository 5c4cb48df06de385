"""Writing a model's boxes as COCO JSON or YOLO labels, one image at a time."""

import json
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from ismt.evaluation.results import coco_results
from ismt.storage.files import replacing, write_text

# Says where a YOLO folder's labels come from, which the format itself has no place for.
YOLO_NOTICE = "MODEL_LABELLED.md"


class LabeledImage(NamedTuple):
    id: int
    name: str
    height: int
    width: int
    boxes: np.ndarray  # (n, 6): x0, y0, x1, y1, score and class index


def write_coco(
    path: Path, images: Iterable[LabeledImage], classes: Sequence[str], ids: Sequence[int], info: dict[str, Any]
) -> int:
    """Write a whole COCO dataset, and return its number of boxes. They wait on disk until the images are through."""
    categories = [{"id": number, "name": name, "supercategory": ""} for number, name in zip(ids, classes, strict=True)]
    head = json.dumps({"info": info | {"model_labelled": True}, "licenses": [], "categories": categories})
    boxes = 0
    with replacing(path) as draft, draft.open("w") as file, tempfile.TemporaryFile("w+", dir=path.parent) as waiting:
        file.write(head.removesuffix("}") + ',\n"images": [')
        for position, image in enumerate(images):
            entry = {"id": image.id, "file_name": image.name, "width": image.width, "height": image.height}
            file.write(_list_item(entry, position))
            for result in coco_results(image.boxes, image.id, ids):
                area = round(result["bbox"][2] * result["bbox"][3], 3)
                entry = {"id": boxes + 1, **result, "area": area, "iscrowd": 0, "segmentation": []}
                waiting.write(_list_item(entry, boxes))
                boxes += 1
        file.write('\n],\n"annotations": [')
        waiting.seek(0)
        shutil.copyfileobj(waiting, file)
        file.write("\n]}\n")
    return boxes


def _list_item(value: dict[str, Any], position: int) -> str:
    return (",\n" if position else "\n") + json.dumps(value)


def write_yolo(folder: Path, images: Iterable[LabeledImage], classes: Sequence[str], notice: str) -> int:
    """Write a label file for each image in place of any earlier ones, and return the number of boxes."""
    labels = folder / "labels"
    labels.mkdir(parents=True, exist_ok=True)
    write_text(folder / YOLO_NOTICE, notice + "\n")
    for stale in labels.rglob("*.txt"):
        stale.unlink()
    write_text(labels / "classes.txt", "".join(f"{name}\n" for name in classes))  # for labelImg
    boxes = 0
    for image in images:
        path = (labels / image.name).with_suffix(".txt")
        if path.exists():  # a.png after a.jpg
            path = labels / f"{image.name}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(_yolo_lines(image))
        boxes += len(image.boxes)
    settings = {"train": "images", "names": dict(enumerate(classes))}
    write_text(folder / "data.yaml", "# Model-labelled.\n" + yaml.safe_dump(settings, allow_unicode=True))
    return boxes


def _yolo_lines(image: LabeledImage) -> str:
    corners = image.boxes[:, :4].reshape(-1, 2, 2) / (image.width, image.height)
    rows = np.hstack([image.boxes[:, 5:], corners.mean(1), corners[:, 1] - corners[:, 0]])
    return "".join("{:.0f} {:.6f} {:.6f} {:.6f} {:.6f}\n".format(*row) for row in rows.tolist())
