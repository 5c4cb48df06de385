"""Finding images that are in two sets, while reading as little as possible."""

import hashlib
import os
from collections.abc import Callable, Hashable, Iterable
from functools import cache
from pathlib import Path

_SAMPLE_BYTES = 1024


class CopyFinder:
    """Remembers what it learns of each file, as one set is compared with several others."""

    def __init__(self) -> None:
        self.size = cache(_size)
        self._sample = cache(self._middle)
        self._digest = cache(_digest)

    def find(self, files: Iterable[str], originals: Iterable[str]) -> dict[str, str]:
        """Map each of `files` that is one of `originals`, or has the same bytes, to that original."""
        files, originals = list(files), list(originals)
        found = _match(files, originals, str)
        files = [file for file in files if file not in found]
        for trait in (self.size, self._sample):
            files = list(_match(files, originals, trait))
            originals = list(_match(originals, files, trait))
        found |= _match(files, originals, os.path.realpath)
        return found | _match([file for file in files if file not in found], originals, self._digest)

    def _middle(self, file: str) -> tuple[int, int] | None:
        """In a large set many files share a size, and their headers are alike too."""
        try:
            with open(file, "rb", buffering=0) as content:  # noqa: PTH123
                content.seek(self.size(file) // 2)
                return self.size(file), hash(content.read(_SAMPLE_BYTES))
        except OSError:
            return None


def describe(copies: dict[str, str]) -> list[str]:
    return [file if file == original else f"{file} = {original}" for file, original in copies.items()]


def _match(files: list[str], originals: list[str], trait: Callable[[str], Hashable]) -> dict[str, str]:
    """A trait that is 0 or None, as for an empty or unreadable file, matches nothing."""
    if not files or not originals:
        return {}
    index = {trait(original): original for original in originals}
    return {file: index[value] for file in files if (value := trait(file)) and value in index}


def _size(file: str) -> int:
    """0 for a missing file."""
    try:
        return os.path.getsize(file)  # noqa: PTH202 (pathlib takes seconds on a large set)
    except (OSError, ValueError):
        return 0


def _digest(file: str) -> bytes:
    with Path(file).open("rb") as content:
        return hashlib.file_digest(content, "sha256").digest()
