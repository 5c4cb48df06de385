"""From an entry of DATASETS.* to its records, by way of Detectron2's DatasetCatalog."""

import difflib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode

from ismt.data import voc
from ismt.data.builtin import BUILTIN
from ismt.data.dataset import Box, Dataset, Record, Request, class_name, stated_size
from ismt.data.formats import Reader, Role, find_splits, read_path
from ismt.data.locate import absolute
from ismt.errors import UserError


def load_dataset(entry: str, role: Role, roots: tuple[Path, ...] = ()) -> Dataset:
    """Read a name or a path. A path is registered as "<role>:<path>", since the role chooses its split."""
    if reader := _named_reader(entry):
        return read_checked(reader, Request(role != "unlabeled", roots))
    read = partial(read_path, _existing(entry), role, roots)
    _register(f"{role}:{entry}", read)
    with _file_errors():
        return _with_distinct_classes(read())


def all_splits(entry: str) -> dict[str, Reader]:
    """Every split of a name or a path."""
    with _file_errors():
        return {"": reader} if (reader := _named_reader(entry)) else find_splits(_existing(entry))


def read_checked(reader: Reader, request: Request) -> Dataset:
    with _file_errors():
        return _with_distinct_classes(reader(request))


def image_roots(image_root: str) -> tuple[Path, ...]:
    if image_root and not absolute(image_root).is_dir():
        raise UserError(f"The image root {image_root} is not a folder.")
    return (absolute(image_root),) if image_root else ()


@contextmanager
def _file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"{error.filename}: {error.strerror}") from error


def _with_distinct_classes(dataset: Dataset) -> Dataset:
    if repeated := [name for name, count in Counter(dataset.classes).items() if count > 1]:
        raise UserError(f"{dataset.source}: several classes are called {repeated[0]!r}. Merge or rename them.")
    return dataset


def _named_reader(entry: str) -> Reader | None:
    return BUILTIN.get(entry) or (partial(_read_registered, entry) if entry in DatasetCatalog else None)


def _existing(entry: str) -> Path:
    if entry and absolute(entry).exists():
        return absolute(entry)
    close = difflib.get_close_matches(entry, BUILTIN, n=1, cutoff=0.8)
    hint = f" Did you mean {close[0]}?" if close else ""
    raise UserError(f"The dataset {entry!r} does not exist: it is no file, folder or registered name.{hint}")


def _register(name: str, read: Callable[[], Dataset]) -> None:
    """For Detectron2's own tools, which take the records from one catalog and the classes from the other."""

    def records() -> list[Record]:
        dataset = read()
        MetadataCatalog.pop(name, None)
        MetadataCatalog.get(name).set(
            thing_classes=dataset.classes,
            thing_dataset_id_to_contiguous_id={number: index for index, number in enumerate(dataset.category_ids)},
        )
        return dataset.records

    DatasetCatalog.pop(name, None)
    DatasetCatalog.register(name, records)


def _read_registered(name: str, request: Request) -> Dataset:
    """A set that the user's own code registered, in Detectron2's standard form."""
    try:
        records = DatasetCatalog.get(name)
    except Exception as error:
        raise UserError(f"The registered dataset {name} failed to load: {error!r}") from error
    metadata = MetadataCatalog.get(name)
    dataset = Dataset(name, voc.FORMAT if metadata.get("evaluator_type") == "pascal_voc" else "registered")
    dataset.classes = [class_name(text) for text in metadata.get("thing_classes", [])]
    ids = {index: number for number, index in metadata.get("thing_dataset_id_to_contiguous_id", {}).items()}
    dataset.category_ids = [int(ids.get(index, index)) for index in range(len(dataset.classes))]
    files = [absolute(record["file_name"]) for record in records]
    base = next((p for p in files[0].parents if all(f.is_relative_to(p) for f in files)), Path()) if files else Path()
    for record, file in zip(records, files, strict=True):
        entries = enumerate(record.get("annotations", ()), 1)
        boxes = [_registered_box(number, entry, dataset) for number, entry in entries] if request.labels else None
        size = stated_size(record.get("height"), record.get("width"))
        image_id = record.get("image_id")
        image_id = image_id if isinstance(image_id, str | None) else int(image_id)
        dataset.add(file.relative_to(base).as_posix(), file, boxes, size, image_id)
    return dataset


def _registered_box(number: int, entry: dict, dataset: Dataset) -> Box:
    if entry["category_id"] not in range(len(dataset.classes)):
        raise UserError(
            f"{dataset.source} has a box of class {entry['category_id']}, "
            f"but its thing_classes in MetadataCatalog name {len(dataset.classes)} classes."
        )
    corners = BoxMode.convert([float(value) for value in entry["bbox"]], entry["bbox_mode"], BoxMode.XYXY_ABS)
    flags = bool(entry.get("iscrowd")), bool(entry.get("difficult"))
    return Box(number, int(entry["category_id"]), tuple(corners), *flags, float(entry.get("area", 0)))


for _name, _reader in BUILTIN.items():
    _register(_name, partial(_reader, Request()))
