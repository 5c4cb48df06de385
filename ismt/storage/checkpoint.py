"""The checkpoint format: a dict of tensors and builtins that `torch.load` opens as it is. See docs/formats.md."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from ismt.errors import DamagedFile, UserError, check_version
from ismt.storage.files import write_bytes

FORMAT_VERSION = 1


def save_checkpoint(path: Path, contents: dict[str, Any]) -> None:
    # Through a buffer, because torch reports a full disk as an obscure RuntimeError.
    buffer = io.BytesIO()
    torch.save({"format_version": FORMAT_VERSION, **contents}, buffer)
    write_bytes(path, buffer.getbuffer())


def load_checkpoint(path: Path) -> dict[str, Any]:
    """Any file saved by PyTorch, ours or not, without running code from it."""
    try:
        # torch.load does not check the archive's checksums.
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if archive.testzip() is not None:
                    raise zipfile.BadZipFile
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise DamagedFile(f"{path} is damaged, or holds objects other than tensors, which could run code.") from error
    except (FileNotFoundError, PermissionError, MemoryError):
        raise
    except Exception as error:  # damage surfaces as almost any type
        raise DamagedFile(f"{path} is damaged or incomplete.") from error
    if not isinstance(contents, dict):
        raise UserError(f"{path} holds no named weights.")
    check_version(path, contents.get("format_version", 0), FORMAT_VERSION)
    return contents
