"""Recognising what a path holds, and which of its splits a user means."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

from ismt.data.coco import is_coco, read_coco
from ismt.data.dataset import Dataset, Request
from ismt.data.images import list_images
from ismt.data.unlabeled import read_folder, read_list
from ismt.data.voc import is_voc, read_voc, read_voc_split
from ismt.data.yolo import is_label_file, read_yolo
from ismt.data.yolo_config import config_in, image_and_label_folders, read_config
from ismt.errors import UserError

Reader = Callable[[Request], Dataset]
Role = Literal["train", "unlabeled", "test"]

_TRAIN, _VAL, _TEST = (
    re.compile(rf"(?<![a-z])({words})(?![a-z])", re.IGNORECASE)
    for words in ("train|training|trainval", "val|valid|validation", "test|testing")
)


def find_splits(path: Path) -> dict[str, Reader]:
    """A reader for each split at `path`, by the split's name. A set that is not divided has the one name ""."""
    if path.is_dir():
        return _declared_splits(path) or {"": _undivided(path) or partial(read_folder, path)}
    suffix = path.suffix.lower()
    if suffix == ".json":
        return {"": partial(read_coco, path)}
    if suffix == ".xml":
        return {"": partial(read_voc, path.parent, [path])}
    if suffix in (".yaml", ".yml", ".data"):
        return _yolo_splits(path)
    if suffix == ".txt":
        return {"": partial(read_voc_split if path.parent.parent.name == "ImageSets" else _read_text_file, path)}
    raise UserError(
        f"{path} is not a dataset. Give a COCO .json, a YOLO data.yaml, a .txt list of images, or a folder. "
        "Unpack an archive first."
    )


def read_path(path: Path, role: Role, roots: tuple[Path, ...]) -> Dataset:
    """The part of `path` that suits the role: validation and test splits serve only for testing."""
    request = Request(role != "unlabeled", roots)
    if role == "unlabeled" and path.is_dir():
        return _read_unlabeled_folder(path, request)
    splits = find_splits(path)
    name = _choose(path, list(splits), role)
    dataset = splits[name](request)
    if len(splits) > 1:
        dataset.report("Datasets of several splits", f"{name} is the {role} set, of {', '.join(splits)} in {path}")
    return dataset


def is_for_testing(split: str) -> bool:
    return bool(_VAL.search(split) or _TEST.search(split)) and not _TRAIN.search(split)


def is_for_validation(split: str) -> bool:
    return is_for_testing(split) and bool(_VAL.search(split))


def _choose(path: Path, names: list[str], role: Role) -> str:
    if role == "test":
        choices = [list(filter(is_for_validation, names)), list(filter(is_for_testing, names)), names]
    else:
        choices = [list(filter(_TRAIN.search, names)), [name for name in names if not is_for_testing(name)]]
    chosen = next(filter(None, choices), names * 2)
    if len(chosen) > 1:
        raise UserError(f"{path} holds {', '.join(names)}. Give the file or folder that is the {role} set.")
    return chosen[0]


def _read_unlabeled_folder(folder: Path, request: Request) -> Dataset:
    dataset = read_folder(folder, request)
    splits = _declared_splits(folder)
    for name in filter(is_for_testing, splits if len(splits) > 1 else ()):
        reserved = {record["file_name"] for record in splits[name](request).records}
        for record in dataset.records:
            if record["file_name"] in reserved:
                dataset.report(f"Unlabeled images left out as part of the split {name}", record["file_name"])
        dataset.records = [record for record in dataset.records if record["file_name"] not in reserved]
    return dataset


def _read_text_file(path: Path, request: Request) -> Dataset:
    """A list of images, which is a YOLO set if they have label files."""
    if is_label_file(path):
        raise UserError(f"{path} holds the YOLO labels of one image. Give its folder, or the data.yaml.")
    dataset = read_yolo([path], None, request) if request.labels else None
    return dataset if dataset and len(dataset.unannotated) < len(dataset.records) else read_list(path, request)


def _declared_splits(folder: Path) -> dict[str, Reader]:
    if config := config_in(folder):
        return _yolo_splits(config)
    return _voc_splits(folder) or _coco_splits(folder) or _split_folders(folder)


def _yolo_splits(path: Path) -> dict[str, Reader]:
    config = read_config(path)
    sources = config.splits or {split.name: [split] for split in _named_as_splits(path.parent)} or {"": [path.parent]}
    return {name: partial(read_yolo, own, config) for name, own in sources.items()}


def _voc_splits(folder: Path) -> dict[str, Reader]:
    # The lists with an underscore are for classification.
    lists = {path.stem: path for path in sorted(folder.glob("ImageSets/Main/*.txt")) if "_" not in path.stem}
    lists = {name: path for name, path in lists.items() if path.stat().st_size}
    if {"trainval", "test"} <= lists.keys():
        lists = {name: lists[name] for name in ("trainval", "test")}
    elif "train" in lists:
        lists.pop("trainval", None)
    return {name: partial(read_voc_split, path) for name, path in lists.items()}


def _coco_splits(folder: Path) -> dict[str, Reader]:
    files = sorted([*folder.glob("*.json"), *folder.glob("[aA]nnotations/*.json")])
    files = [file for file in files if not file.name.startswith(("captions_", "person_keypoints_")) and is_coco(file)]
    names = [file.relative_to(folder).as_posix() for file in files] if len(files) > 1 else [""] * len(files)
    return {name: partial(read_coco, file) for name, file in zip(names, files, strict=True)}


def _split_folders(folder: Path) -> dict[str, Reader]:
    readers = {split.name: _coco_splits(split).get("") or _undivided(split) for split in _named_as_splits(folder)}
    return {name: reader for name, reader in readers.items() if reader}


def _named_as_splits(folder: Path) -> list[Path]:
    for parent in (folder / "labels", folder / "Annotations", folder / "annotations", folder):
        found = [path for path in parent.glob("*/") if _TRAIN.search(path.name) or is_for_testing(path.name)]
        if found:
            return sorted(found)
    return []


def _undivided(folder: Path) -> Reader | None:
    """A reader of the VOC or YOLO files at any depth, if there are some."""
    label_folder = image_and_label_folders(folder)[1]
    voc_folder = next(folder.glob("[aA]nnotations/"), label_folder)
    files = [file for file in list_images(voc_folder)[1] if not file.name.startswith(".")]
    if any(map(is_voc, files)):
        xml = [file for file in files if file.suffix.lower() == ".xml"]
        return _if_one_split(voc_folder, files, partial(read_voc, voc_folder, xml))
    files = files if voc_folder == label_folder else list_images(label_folder)[1]
    if any(map(is_label_file, files)):
        return _if_one_split(label_folder, files, partial(read_yolo, [folder], None))
    return None


def _if_one_split(folder: Path, files: list[Path], reader: Reader) -> Reader:
    """Reading all that lies above a dataset's root would mix its test images into training, or miss its images."""

    def read(request: Request) -> Dataset:
        for parent in sorted({file.parent for file in files}) if request.labels else ():
            parts = parent.relative_to(folder).parts
            if "ImageSets" in parts[1:] or any(map(is_for_testing, parts)):
                raise UserError(f"{folder} holds a dataset's splits further down, such as {parent}. Give its root.")
            if "labels" in parts and (images := folder.joinpath(*parts[: parts.index("labels")]) / "images").is_dir():
                raise UserError(f"{folder} holds a dataset further down. Give its root, {images.parent}.")
        return reader(request)

    return read
