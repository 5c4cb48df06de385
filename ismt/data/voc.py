"""Pascal VOC XML: one file for each image."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from msgspec.structs import replace

from ismt.data.dataset import Box, Dataset, Request, class_name, read_lines, stated_size
from ismt.data.images import is_image
from ismt.data.locate import locate
from ismt.errors import UserError

FORMAT = "Pascal VOC"

_FLAGS = {
    "": False,
    "0": False,
    "false": False,
    "no": False,
    "unspecified": False,
    "1": True,
    "true": True,
    "yes": True,
}


class _File(NamedTuple):
    stem: str
    image: str
    size: tuple[int, int] | None
    objects: list[tuple[str, Box]]


def is_voc(path: Path) -> bool:
    """A quick look, to tell annotation files from the other XML files in a folder."""
    if path.suffix.lower() != ".xml" or not path.is_file():
        return False
    with path.open("rb") as file:
        return b"<annotation" in file.read(4096)


def read_voc_split(split: Path, request: Request) -> Dataset:
    """The images that a file such as ImageSets/Main/trainval.txt lists."""
    folder = split.parents[2] / "Annotations"
    stems = [Path(line).with_suffix("").as_posix() if is_image(line) else line for line in read_lines(split)]
    dataset = read_voc(folder, [folder / f"{stem}.xml" for stem in stems], request)
    dataset.source = str(split)
    return dataset


def read_voc(folder: Path, files: Sequence[Path], request: Request) -> Dataset:
    """`files` lie at any depth below `folder`. The classes are the names that they use, sorted."""
    dataset = Dataset(str(folder), FORMAT)
    parsed = []
    for file in files:
        try:
            parsed.append(_parse(file, file.relative_to(folder).with_suffix("").as_posix(), request.labels))
        except (ElementTree.ParseError, OSError, LookupError, ValueError) as error:
            dataset.report("Unreadable VOC files", f"{file}: {getattr(error, 'strerror', error)}", fatal=request.labels)
    dataset.classes = sorted({name for entry in parsed for name, _ in entry.objects})
    dataset.category_ids = list(range(1, len(dataset.classes) + 1))
    index = {name: position for position, name in enumerate(dataset.classes)}
    for entry, image in zip(parsed, _find_images(folder, parsed, request), strict=True):
        boxes = [replace(box, category=index[name]) for name, box in entry.objects] if request.labels else None
        dataset.add(Path(entry.stem).with_name(Path(image).name).as_posix(), image, boxes, entry.size, entry.stem)
    return dataset


def _find_images(folder: Path, parsed: Sequence[_File], request: Request) -> list[str]:
    """By the XML file's own name first, as <filename> goes stale when files are renamed."""
    beside = [base / name for base in (folder.parent, folder) for name in ("JPEGImages", "images", "img")]
    above = [folder.parent.parent / name / folder.name for name in ("JPEGImages", "images")]
    folders = [folder, *beside, *above, folder.parent]
    stated = [Path(entry.stem).parent / entry.image for entry in parsed]
    by_filename = locate([path.as_posix() for path in stated], folders, request.roots)
    by_stem = locate([entry.stem for entry in parsed], folders, request.roots)
    return [
        named if not Path(same).is_file() or (Path(named).stem == Path(same).stem and Path(named).is_file()) else same
        for named, same in zip(by_filename, by_stem, strict=True)
    ]


def _parse(file: Path, stem: str, labels: bool) -> _File:
    root = ElementTree.parse(file).getroot()
    if root.tag == "annotations":
        raise UserError(f'{file} is "CVAT for images" XML, not Pascal VOC. Export it as COCO, Pascal VOC or YOLO.')
    if root.tag != "annotation":
        raise ValueError(f"the root element is <{root.tag}>, not <annotation>")
    image = _text(root, "filename").replace("\\", "/").rpartition("/")[2] or file.stem
    sides = (_text(root, f"size/{side}") for side in ("height", "width"))
    size = stated_size(*(float(side) if side.replace(".", "", 1).isdecimal() else None for side in sides))
    elements = root.findall("object") if labels else []
    return _File(stem, image, size, [_object(element, number) for number, element in enumerate(elements, 1)])


def _object(element: ElementTree.Element, number: int) -> tuple[str, Box]:
    name, difficult = class_name(_text(element, "name")), _text(element, "difficult").lower()
    if not name:
        raise ValueError(f"object {number} has no <name>")
    if difficult not in _FLAGS:
        raise ValueError(f"object {number} has {difficult!r} for <difficult>, not 0 or 1")
    x0, y0, x1, y1 = (_coordinate(element, tag, number) for tag in ("xmin", "ymin", "xmax", "ymax"))
    if x0 < x1 and y0 < y1:  # VOC counts pixels from 1. A stray click stays empty, and is dropped.
        x0, y0 = x0 - 1, y0 - 1
    return name, Box(number, 0, (x0, y0, x1, y1), difficult=_FLAGS[difficult])


def _coordinate(element: ElementTree.Element, tag: str, number: int) -> float:
    text = _text(element, f"bndbox/{tag}")
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"object {number} has {text!r} for <bndbox><{tag}>, not a number such as 12.5") from None


def _text(element: ElementTree.Element, path: str) -> str:
    return element.findtext(path, "").strip()
