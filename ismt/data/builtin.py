"""The datasets that have a name: COCO and VOC in Detectron2's layout, and the generated shapes."""

import os
from functools import partial
from pathlib import Path

from ismt.data.coco import read_coco
from ismt.data.dataset import Dataset, Request
from ismt.data.formats import Reader
from ismt.data.locate import absolute
from ismt.data.shapes import shapes_file
from ismt.data.voc import read_voc_split
from ismt.errors import UserError

# As COCO spells them.
_VOC_CLASSES = {
    *("airplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "dining table", "dog"),
    *("horse", "motorcycle", "person", "potted plant", "sheep", "couch", "train", "tv"),
}


def _existing(relative: str) -> Path:
    path = absolute(os.environ.get("DETECTRON2_DATASETS", "datasets")) / relative
    if not path.is_file():
        raise UserError(f"{path} does not exist. Set DETECTRON2_DATASETS to the folder that holds {relative}.")
    return path


def _coco(stem: str, request: Request) -> Dataset:
    return read_coco(_existing(f"coco/annotations/{stem}.json"), request)


def _coco_voc20(request: Request) -> Dataset:
    """The train2017 images that have objects, all of VOC's classes. Their labels are never given out."""
    full = _coco("instances_train2017", request._replace(labels=True))
    dataset = Dataset(full.source, full.format)
    for record in full.records:
        classes = {full.classes[box["category_id"]] for box in record.pop("annotations")}
        if classes and classes <= _VOC_CLASSES:
            dataset.records.append(record)
    return dataset


def _voc(year: int, split: str, request: Request) -> Dataset:
    return read_voc_split(_existing(f"VOC{year}/ImageSets/Main/{split}.txt"), request)


def _shapes(split: str, request: Request) -> Dataset:
    return read_coco(shapes_file(split), request)


BUILTIN: dict[str, Reader] = {
    "ismt_coco_2017_train": partial(_coco, "instances_train2017"),
    "ismt_coco_2017_val": partial(_coco, "instances_val2017"),
    "ismt_coco_2017_unlabeled": partial(_coco, "image_info_unlabeled2017"),
    "ismt_coco_2017_voc20": _coco_voc20,
    "ismt_voc_2007_trainval": partial(_voc, 2007, "trainval"),
    "ismt_voc_2007_test": partial(_voc, 2007, "test"),
    "ismt_voc_2012_trainval": partial(_voc, 2012, "trainval"),
    "ismt_shapes_labeled": partial(_shapes, "labeled"),
    "ismt_shapes_unlabeled": partial(_shapes, "unlabeled"),
    "ismt_shapes_test": partial(_shapes, "test"),
}
