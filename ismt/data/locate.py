"""Finding the image files that an annotation file or a list names."""

import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from ismt.data.images import is_image

# Names tried in each candidate folder.
_SAMPLE = 200


def locate(names: Sequence[str], folders: Sequence[Path], roots: Sequence[Path] = ()) -> list[str]:
    """The absolute path of each name; for an image that is not found, where it was expected.

    The set as a whole goes to the one place that holds most of it, since other folders may hold other pictures
    under the same names. On a tie the format's own `folders` come before the user's `roots`. Leading folders of
    the names, which tools copy from the machine they ran on, are dropped if need be.
    """
    finder = _Finder()
    places = [str(folder) for folder in dict.fromkeys([*folders, *roots]) if folder.is_dir()] or [str(folders[0])]
    names = [name.replace("\\", "/") for name in names]
    best = (0, places[0], names)
    while True:
        sample = names[:: len(names) // _SAMPLE + 1]
        for place in places:
            found = sum(finder.find(place, name) is not None for name in sample)
            if found > best[0]:
                best = (found, place, names)
            if found == len(sample):
                break
        shorter = [name.split("/", 1)[-1] for name in names]
        if best[0] == len(sample) or shorter == names or len(set(shorter)) < len(set(names)):
            break
        names = shorter
    _, place, names = best
    others = [str(root) for root in roots] if Path(place) in roots else []
    return [
        finder.find(place, name)
        or next(filter(None, (finder.find(other, name) for other in others)), _join(place, name))
        for name in names
    ]


def absolute(path: str | Path) -> Path:
    """Without `..`, and without following links: a dataset's layout is the one that the user sees."""
    return Path(_join(str(Path.cwd()), str(Path(path).expanduser())))


def _join(folder: str, name: str) -> str:
    return os.path.normpath(os.path.join(folder, name))  # noqa: PTH118 (pathlib takes seconds on a large set)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class _Finder:
    """Matches names as Windows and macOS do, whatever their case and accents' form, and also without a suffix."""

    def __init__(self) -> None:
        self._listings: dict[str, dict[str, str]] = {}

    def find(self, folder: str, name: str) -> str | None:
        path = _join(folder, name)
        if os.path.isfile(path):  # noqa: PTH113
            return path
        parent, base = os.path.split(path)
        if parent not in self._listings:
            self._listings[parent] = self._list(Path(parent))
        return self._listings[parent].get(_folded(base))

    @staticmethod
    def _list(folder: Path) -> dict[str, str]:
        images = sorted((file for file in folder.glob("*") if is_image(file.name)), key=str, reverse=True)
        return {_folded(name): str(file) for file in images for name in (file.stem, file.name)}
