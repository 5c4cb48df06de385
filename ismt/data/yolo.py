"""YOLO labels: a text file for each image, with one object a line, in fractions of the image's size."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ismt.data.dataset import Box, Dataset, Request, measure, read_lines, read_text
from ismt.data.images import list_images
from ismt.data.locate import locate
from ismt.data.unlabeled import read_list
from ismt.data.yolo_config import YoloConfig, find_config, image_and_label_folders, twin
from ismt.errors import UserError

# Boxes may reach past the border, but a value beyond this is in pixels.
_MAX_FRACTION = 2.0
# With no names, a larger number than this is a mistake, not a class.
_MAX_UNNAMED_CLASS = 9999


class _Pair(NamedTuple):
    name: str
    image: str
    label: Path | None


def is_label_file(path: Path) -> bool:
    """Whether a file starts with a row of numbers, unlike a class list, an image list or a README."""
    if path.suffix.lower() != ".txt" or path.name.startswith(".") or not path.is_file():
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return re.match(r"(\s*#.*\n)*\s*\d[\d.]*([ \t,;]+[-+\d.eE]+){4}", file.read(1024)) is not None


def read_yolo(sources: Sequence[Path], config: YoloConfig | None, request: Request) -> Dataset:
    """`sources` are folders or lists of images. Without a `config`, the class names are looked for around them."""
    dataset = Dataset(", ".join(map(str, sources)), "YOLO")
    pairs = [pair for source in sources for pair in _pairs(source, request, dataset)]
    if not request.labels:
        for pair in pairs:
            dataset.add(pair.name, pair.image)
        return dataset
    config = config or find_config(sources[0])
    names = dict(config.names)
    _compare_class_lists(config, {pair.label.parent for pair in pairs if pair.label}, dataset)
    rows = [list(_rows(pair.label, config, dataset)) if pair.label else [] for pair in pairs]
    if not names:
        names = {n: str(n) for n in range(1 + max((box.category for own in rows for box in own), default=-1))}
        dataset.report("Classes named by their numbers, for want of a data.yaml or classes.txt", dataset.source)
    dataset.category_ids = sorted(names)
    dataset.classes = [names[number] for number in dataset.category_ids]
    index = {number: position for position, number in enumerate(dataset.category_ids)}
    for pair, own in zip(pairs, rows, strict=True):
        size = measure(pair.image)
        dataset.add(pair.name, pair.image, [_in_pixels(box, index[box.category], size) for box in own], size)
        if pair.label is None:
            dataset.unannotated.add(pair.image)
    return dataset


def _pairs(source: Path, request: Request, dataset: Dataset) -> Iterator[_Pair]:
    if source.is_file():
        listed = read_list(source, request, [source.parent.parent])
        dataset.problems += listed.problems
        for record in listed.records:
            image = Path(record["file_name"])
            places = (twin(image.parent, "images", "labels"), image.parent, source.parent / "labels")
            labels = (place / f"{image.stem}.txt" for place in places)
            yield _Pair(record["name"], str(image), next(filter(Path.is_file, labels), None))
    else:
        yield from _folder_pairs(*image_and_label_folders(source), request)


def _folder_pairs(image_folder: Path, label_folder: Path, request: Request) -> Iterable[_Pair]:
    """Every image of the folder, and every label file, whose image may be in one of the user's roots."""
    images = list_images(image_folder)[0] if image_folder.is_dir() else []
    files = [file for file in list_images(label_folder)[1] if file.suffix.lower() == ".txt"]
    labels = {_stem(file, label_folder): file for file in files if not file.name.startswith(".")}
    pairs = {}
    for image in images:
        name = image.relative_to(image_folder).as_posix()
        pairs[str(image)] = _Pair(name, str(image), labels.get(name) or labels.get(_stem(image, image_folder)))
    paired = {pair.label for pair in pairs.values()}
    alone = [
        stem
        for stem, file in labels.items()
        if file not in paired and (is_label_file(file) or (not images and not read_text(file).strip()))
    ]
    for stem, found in zip(alone, locate(alone, [image_folder], request.roots), strict=True):
        if found in pairs and pairs[found].label:
            raise UserError(f"{pairs[found].label} and {labels[stem]} both seem to be the labels of {found}.")
        pairs[found] = _Pair(Path(stem).with_name(Path(found).name).as_posix(), found, labels[stem])
    return pairs.values()


def _stem(file: Path, folder: Path) -> str:
    return file.relative_to(folder).with_suffix("").as_posix()


def _compare_class_lists(config: YoloConfig, label_folders: set[Path], dataset: Dataset) -> None:
    """labelImg numbers the classes by the classes.txt that it writes among the labels."""
    numbers = {name: number for number, name in config.names.items()}
    for path in sorted(folder / "classes.txt" for folder in label_folders):
        for number, name in enumerate(read_lines(path) if path.is_file() and config.names else []):
            if numbers.get(name, number) != number:
                raise UserError(f"{name!r} is class {number} in {path} but {numbers[name]} in {config.path}.")
            if name not in numbers and number in config.names:
                where = f"{name!r} in {path} is read as {config.names[number]!r}"
                dataset.report(f"Classes that {config.path} names differently", where)


def _rows(path: Path, config: YoloConfig, dataset: Dataset) -> Iterator[Box]:
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if fields := line.partition("#")[0].split():
            try:
                yield _row(number, fields, config)
            except ValueError as error:
                dataset.report("Unreadable YOLO lines", f"{path}, line {number}: {error}", fatal=True)


def _row(number: int, fields: list[str], config: YoloConfig) -> Box:
    """A box, perhaps with a score or keypoints after it, or a polygon."""
    category, *values = map(float, fields[:5] if config.keypoints or len(fields) == 6 else fields)
    if len(values) < 4 or len(values) % 2:
        raise ValueError(f"{len(fields)} values, where 'class x_centre y_centre width height' or a polygon is needed")
    if not category.is_integer() or int(category) not in (config.names or range(_MAX_UNNAMED_CLASS + 1)):
        raise ValueError(f"class {fields[0]} is not among those of {config.path or 'a YOLO set'}, numbered from 0")
    if max(values) > _MAX_FRACTION:
        raise ValueError(f"{max(values):g} is not a fraction of the image's size")
    if len(values) > 4:
        return Box(number, int(category), (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])))
    x, y, width, height = values
    return Box(number, int(category), (x - width / 2, y - height / 2, x + width / 2, y + height / 2))


def _in_pixels(box: Box, category: int, size: tuple[int, int] | None) -> Box:
    height, width = size or (1, 1)
    x0, y0, x1, y1 = box.corners
    return Box(box.id, category, (x0 * width, y0 * height, x1 * width, y1 * height))
