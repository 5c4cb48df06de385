"""Where a YOLO dataset keeps its class names and splits: data.yaml, Darknet's obj.data, or a list of names."""

import re
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

import yaml

from ismt.data.dataset import class_name, read_lines, read_text
from ismt.data.locate import absolute
from ismt.errors import UserError

# Folders that are part of a dataset's layout, so that its class names may be in the folder above.
_INNER_FOLDER = re.compile(r"images|labels|obj(_.*)?|(train|val|test).*", re.IGNORECASE)


@dataclass
class YoloConfig:
    path: Path | None = None
    names: dict[int, str] = field(default_factory=dict)
    # The folders or lists of each split that is on disk.
    splits: dict[str, list[Path]] = field(default_factory=dict)
    keypoints: bool = False


def is_config(path: Path) -> bool:
    """Whether a file is a data.yaml or an obj.data, whatever it is called."""
    if path.suffix.lower() not in (".yaml", ".yml", ".data") or path.name.startswith(".") or not path.is_file():
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return re.search(r"^\s*\"?names\"?\s*[:=]", file.read(2**20), re.MULTILINE) is not None


def config_in(folder: Path) -> Path | None:
    found = sorted(filter(is_config, folder.glob("*")))
    if len(found) > 1 and len({str(read_config(path).names) + str(read_config(path).splits) for path in found}) > 1:
        raise UserError(f"{folder} holds several YOLO datasets: {', '.join(path.name for path in found)}. Name one.")
    return found[0] if found else None


def read_config(path: Path) -> YoloConfig:
    if path.suffix.lower() == ".data":
        entries: dict = {key.strip(): value.strip() for key, _, value in (s.partition("=") for s in read_lines(path))}
    else:
        entries = _read_yaml(path)
    config = YoloConfig(path, _names(entries.get("names"), path), keypoints="kpt_shape" in entries)
    if (count := str(entries.get("nc") or len(config.names))) != str(len(config.names)):
        raise UserError(f"{path}: nc is {count}, but there are {len(config.names)} names.")
    root = str(entries.get("path") or "").replace("\\", "/")
    for split in ("train", "val", "valid", "test"):
        listed = entries.get(split) or []
        sources = [
            _resolve(str(name), path.parent, root) for name in (listed if isinstance(listed, list) else [listed])
        ]
        if any(sources) and not all(sources):
            raise UserError(f"{path}: {listed[sources.index(None)]}, a part of {split}, does not exist.")
        if any(sources):
            config.splits[split] = [source for source in sources if source]
    return config


def find_config(source: Path) -> YoloConfig:
    """The class names of a folder or list that was given without its data.yaml. They may be none."""
    folders = [source.parent] if source.is_file() else [image_and_label_folders(source)[1], source]
    while _INNER_FOLDER.fullmatch(folders[-1].name):
        folders.append(folders[-1].parent)
    if path := next(filter(None, map(config_in, folders)), None):
        return read_config(path)
    patterns = ("classes.txt", "*.names", "_darknet.labels", "labels.txt")
    path = next((path for folder in folders for pattern in patterns for path in sorted(folder.glob(pattern))), None)
    return YoloConfig(path, _name_list(path)) if path else YoloConfig()


def image_and_label_folders(folder: Path) -> tuple[Path, Path]:
    """From either of the two, or from the folder that holds both. Darknet keeps them in one."""
    if (folder / "labels").is_dir():
        return folder / "images" if (folder / "images").is_dir() else folder, folder / "labels"
    if (labels := twin(folder, "images", "labels")) != folder and labels.is_dir():
        return folder, labels
    images = twin(folder, "labels", "images")
    return images if images.is_dir() else folder, folder


def twin(path: Path, old: str, new: str) -> Path:
    """`path` with its last folder called `old` renamed."""
    head, found, tail = f"{path}/".rpartition(f"/{old}/")
    return Path(f"{head}/{new}/{tail}") if found else path


def _read_yaml(path: Path) -> dict:
    try:
        # Every value stays a string, so that classes called "no" or "010" keep their names.
        entries = yaml.load(read_text(path), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(entries, dict):
        raise UserError(f"{path} is not a YOLO data.yaml, which has the keys train, val and names.")
    return entries


def _names(names: object, path: Path) -> dict[int, str]:
    if isinstance(names, str) and names and (file := _resolve(names, path.parent)):
        return _name_list(file)
    if isinstance(names, list):
        names = dict(enumerate(names))
    if isinstance(names, dict) and all(str(key).isdecimal() and isinstance(names[key], str) for key in names):
        return {int(key): class_name(name) for key, name in names.items()}
    raise UserError(f"{path}: `names` must list the classes, map numbers to them, or be a file of them that exists.")


def _name_list(path: Path) -> dict[int, str]:
    return dict(enumerate(map(class_name, read_lines(path))))


def _resolve(name: str, folder: Path, root: str = "") -> Path | None:
    """Find what a config in `folder` names, or else the labels of those images. `root` is its `path` entry."""
    path = Path(name.replace("\\", "/")).expanduser()
    bases = [folder / Path(root).expanduser(), folder]
    if root:  # Ultralytics also looks in a folder of datasets.
        bases += [folder.parent / root, folder.parent / "datasets" / root]
    places = [base / path for base in bases]
    if path.parts[:1] in (("..",), ("data",)):  # Roboflow and CVAT add these to what lies beside the config.
        places.insert(0 if path.parts[0] == ".." else len(places), folder.joinpath(*path.parts[1:]))
    elif PureWindowsPath(path).root:  # Perhaps a path on the machine that the dataset came from.
        places += [folder.joinpath(*path.parts[start:]) for start in range(1, len(path.parts))]
    found = map(absolute, places)
    return next((place for place in found if place.exists() or twin(place, "images", "labels").is_dir()), None)
