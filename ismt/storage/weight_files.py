"""Finding and reading the files that MODEL.WEIGHTS may name, without running code from them."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.utils.file_io import PathManager
from safetensors import SafetensorError
from safetensors.torch import load_file

from ismt.errors import UserError
from ismt.storage.checkpoint import load_checkpoint

ADMITTED = {
    "numpy.ndarray",
    "numpy.dtype",
    "numpy._core.multiarray._reconstruct",
    "numpy._core.numeric._frombuffer",
    "collections.OrderedDict",
    "_codecs.encode",
}


def locate_weights(name: str) -> Path:
    """The local file for a path, an `hf://` model or a `detectron2://` or web address, downloaded if need be."""
    try:
        if name.startswith("hf://"):
            from huggingface_hub import hf_hub_download

            owner, model, *file = name.removeprefix("hf://").split("/")
            return Path(hf_hub_download(f"{owner}/{model}", "/".join(file) or "model.safetensors"))
        path = Path(PathManager.get_local_path(name) if "://" in name else name).expanduser()
    except Exception as error:  # each client has errors of its own
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Could not fetch the weights {name} ({reason}). Offline, set MODEL.WEIGHTS to a file."
        ) from error
    if not path.is_file():
        raise UserError(f"The weights {name} are not a file.")
    return path


def read_weights(path: Path) -> dict[str, Any]:
    """The file's contents, with its tensors under "model"."""
    if path.suffix == ".safetensors":
        try:
            return {"model": load_file(path)}
        except SafetensorError as error:
            raise UserError(f"{path} is damaged: {error}") from error
    contents = read_pickled_arrays(path) if path.suffix == ".pkl" else load_checkpoint(path)
    key = next((key for key in ("model", "blobs", "state_dict") if isinstance(contents.get(key), dict)), None)
    named = contents[key] if key else contents
    tensors = {
        name: torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value
        for name, value in named.items()
        if isinstance(name, str) and is_numeric(value)
    }
    return {**(contents if key else {}), "model": tensors}


def is_numeric(value: object) -> bool:
    return isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")


class ArrayUnpickler(pickle.Unpickler):
    """Admits what a model-zoo file holds, which is dicts of NumPy arrays, and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}".replace("numpy.core.", "numpy._core.") in ADMITTED:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which could run code")


def read_pickled_arrays(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        try:
            return dict(ArrayUnpickler(file, encoding="latin1").load())
        except Exception as error:  # damage surfaces as almost any type
            raise UserError(f"{path} is not a model-zoo file of arrays: {error}.") from error
