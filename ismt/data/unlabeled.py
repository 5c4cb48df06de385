"""Images without labels: a folder of them, or a text file of paths."""

from collections.abc import Sequence
from pathlib import Path

from ismt.data.dataset import Dataset, Request, read_lines
from ismt.data.images import is_image, list_images
from ismt.data.locate import locate


def read_folder(folder: Path, request: Request) -> Dataset:
    dataset = Dataset(str(folder), "image folder")
    images, skipped = list_images(folder)
    prefix = len(str(folder / "x")) - 1
    for image in images:
        dataset.add(str(image)[prefix:], image)
    for file in skipped:
        dataset.report("Files skipped as not images", file)
    return dataset


def read_list(path: Path, request: Request, folders: Sequence[Path] = ()) -> Dataset:
    """One path a line: absolute, or relative to the list, to `folders` or to the working folder."""
    dataset = Dataset(str(path), "image list")
    names = []
    for line in read_lines(path):
        name = line.strip("\"'").replace("\\", "/").removeprefix("./")
        if is_image(name.rpartition("/")[2]) and not name.startswith("# "):
            names.append(name)
        else:
            dataset.report("Lines skipped as not images", f"{line[:200]!r} in {path}")
    names = list(dict.fromkeys(names))
    for name, file in zip(names, locate(names, [path.parent, *folders, Path.cwd()], request.roots), strict=True):
        dataset.add(name, file)
    return dataset
