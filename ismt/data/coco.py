"""COCO JSON."""

import codecs
import mmap
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import msgspec
import pycocotools.mask

from ismt.data.dataset import Box, Dataset, Request, class_name, stated_size
from ismt.data.locate import locate
from ismt.errors import UserError

_Id = int | float | str


class _Image(msgspec.Struct, gc=False):
    file_name: str
    id: _Id | None = None
    width: float | None = None
    height: float | None = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: _Id
    category_id: _Id
    id: _Id | None = None
    bbox: list[float] | None = None
    area: float | None = None
    iscrowd: bool | float | None = None
    difficult: bool | float | None = None
    # Most of a large file. It is decoded only where there is no box.
    segmentation: msgspec.Raw = msgspec.Raw(b"null")


class _Category(msgspec.Struct):
    id: _Id
    name: str | int
    supercategory: object = None


class _Images(msgspec.Struct):
    images: list[_Image]


class _Labeled(_Images):
    annotations: list[_Annotation] | None = None
    categories: list[_Category] | None = None


def is_coco(path: Path) -> bool:
    """A quick look, to tell annotation files from the other JSON files in a folder."""
    if path.suffix.lower() != ".json" or not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(b'"images"') >= 0 and content.find(b'"file_name"') >= 0


def read_coco(path: Path, request: Request) -> Dataset:
    """Images stay in the file's order, which STAC's folds depend on."""
    dataset = Dataset(str(path), "COCO JSON")
    content = _decode(path, _Labeled if request.labels else _Images)
    boxes = _boxes_by_image(content, dataset) if isinstance(content, _Labeled) else None
    files = locate([image.file_name for image in content.images], _image_folders(path), request.roots)
    for image, file in zip(content.images, files, strict=True):
        own = None if boxes is None else boxes.get(_key(image.id), [])
        image_id = int(image.id) if isinstance(image.id, float) else image.id
        dataset.add(image.file_name.replace("\\", "/"), file, own, stated_size(image.height, image.width), image_id)
    return dataset


def _decode(path: Path, shape: type[_Images]) -> _Images:
    try:
        return msgspec.json.decode(path.read_bytes().removeprefix(codecs.BOM_UTF8), type=shape, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"{path} is not COCO JSON: {error}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON in UTF-8: {error}") from None


def _key(identifier: _Id | None) -> str:
    """7, 7.0 and "7" are one id."""
    return str(identifier).removesuffix(".0")


def _image_folders(path: Path) -> list[Path]:
    """Where Roboflow, CVAT, FiftyOne, Label Studio and the COCO dataset itself put the images."""
    split = re.sub(r"^(instances|image_info|annotations|person_keypoints)_", "", path.stem)
    inside = (split, f"images/{split}", "", "images", "data", "JPEGImages")
    return [path.parent, *(base / name for base in (path.parent, path.parent.parent) for name in inside)]


def _boxes_by_image(content: _Labeled, dataset: Dataset) -> dict[str, list[Box]]:
    annotations = content.annotations or []
    classes = _read_classes(content.categories or [], annotations, dataset)
    images: dict[str, _Image] = {}
    for image in content.images:
        if images.setdefault(_key(image.id), image) is not image and annotations:
            dataset.report("Images without an id of their own", f"{image.file_name} in {dataset.source}", fatal=True)
    boxes = defaultdict(list)
    for position, entry in enumerate(annotations):
        image_key, category = _key(entry.image_id), classes.get(_key(entry.category_id))
        box_id = f"#{position}" if entry.id is None else entry.id
        corners = _corners(entry)
        if image_key in images and category is not None and corners:
            boxes[image_key].append(
                Box(box_id, category, corners, bool(entry.iscrowd), bool(entry.difficult), entry.area)
            )
            continue
        where = f"annotation {box_id} of {dataset.source}"
        if image_key not in images:
            dataset.report("Annotations ignored because their image is not listed", where)
        elif category is None:
            dataset.report("Annotations of an unlisted category", f"{where} has {entry.category_id}", fatal=True)
        else:
            dataset.report("Annotations with neither a bbox of four numbers nor a segmentation", where, fatal=True)
    if boxes and all(max(box.corners) <= 1.001 for own in boxes.values() for box in own):
        dataset.report("Boxes given as fractions of the image, where COCO needs pixels", dataset.source, fatal=True)
    return boxes


def _read_classes(categories: list[_Category], annotations: Sequence[_Annotation], dataset: Dataset) -> dict[str, int]:
    """Fill in the dataset's classes, ordered by id as Detectron2 does, and return each id's class index."""
    used = {_key(identifier) for identifier in {entry.category_id for entry in annotations}}
    categories = categories or [_Category(key, key) for key in sorted(used)]
    names: dict[str, str] = {}
    for category in categories:
        key, name = _key(category.id), class_name(category.name)
        is_parent = category.supercategory == "none" and any(c.supercategory == category.name for c in categories)
        if is_parent and key not in used:  # Roboflow adds one, named after the project.
            dataset.report("Categories ignored as headings with no box", f"{name} (id {key}) in {dataset.source}")
        elif names.setdefault(key, name) != name:
            raise UserError(f"{dataset.source}: the category id {key} is both {names[key]!r} and {name!r}.")
    numeric = all(re.fullmatch(r"-?\d+", key) for key in names)
    keys = sorted(names, key=int) if numeric else list(names)
    dataset.classes = [names[key] for key in keys]
    dataset.category_ids = [int(key) for key in keys] if numeric else list(range(1, len(keys) + 1))
    return {key: index for index, key in enumerate(keys)}


def _corners(entry: _Annotation) -> tuple[float, float, float, float] | None:
    if not entry.bbox:
        return _outline_corners(msgspec.json.decode(entry.segmentation))
    if len(entry.bbox) != 4:
        return None
    x, y, width, height = entry.bbox
    return x, y, x + width, y + height


def _outline_corners(outline: list | dict) -> tuple[float, float, float, float] | None:
    """The box around polygons or a run-length mask."""
    try:
        if isinstance(outline, dict):
            if isinstance(outline["counts"], list):
                outline = pycocotools.mask.frPyObjects(outline, *outline["size"])
            x, y, width, height = pycocotools.mask.toBbox(outline).tolist()
            return x, y, x + width, y + height
        values = [float(value) for polygon in outline for value in polygon]
        return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    except (KeyError, TypeError, ValueError):
        return None
