"""Choosing where results go, so that they replace nothing."""

from collections.abc import Iterable
from pathlib import Path

from ismt.errors import UserError
from ismt.storage.run_folder import new_folder


def output_folder(given: Path | None, default: Path, names: Iterable[str]) -> Path:
    """A folder that holds none of `names`. If the default does, it gets a number; the user's own is refused."""
    folder = given or default
    if folder.is_file():
        raise UserError(f"The output folder {folder} is a file. Choose another --output.")
    if taken := [name for name in names if (folder / name).exists()]:
        if given:
            raise UserError(f"{folder / taken[0]} exists already. Remove it, or choose another --output.")
        return new_folder(default, 2)
    folder.mkdir(parents=True, exist_ok=True)
    return folder
