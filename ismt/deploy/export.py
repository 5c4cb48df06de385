"""`ismt export`: a trained model in files that need nothing of this package."""

import io
from pathlib import Path
from typing import Any

import torch

from ismt.deploy.destination import output_folder
from ismt.deploy.onnx_graph import to_onnx
from ismt.deploy.stock import as_yaml, stock_model, stock_settings
from ismt.deploy.trained import TrainedModel
from ismt.storage.files import write_bytes, write_json, write_text


def export_detectron2(run: Path, output: Path | None = None) -> str:
    """Write the folder, and return what to tell the user."""
    trained = TrainedModel(run)
    weights = io.BytesIO()
    torch.save({"model": stock_model(trained).state_dict()}, weights)
    folder = output_folder(output, trained.path.with_name("export"), ("model.pth", "config.yaml", "classes.json"))
    write_bytes(folder / "model.pth", weights.getvalue())
    settings = stock_settings(trained) | {"MODEL.WEIGHTS": str(folder.absolute() / "model.pth")}
    write_text(folder / "config.yaml", as_yaml(settings))
    write_json(folder / "classes.json", _facts(trained))
    return f"Exported {trained} to {folder}: model.pth, config.yaml and classes.json."


def export_onnx(run: Path, output: Path | None = None) -> str:
    """`output` is a .onnx file, or a folder for model.onnx. Returns what to tell the user."""
    trained, name = TrainedModel(run), "model.onnx"
    if output and output.suffix.lower() == ".onnx":
        output, name = output.parent, output.name
    sizes = {"min_size": trained.cfg.INPUT.MIN_SIZE_TEST, "max_size": trained.cfg.INPUT.MAX_SIZE_TEST}
    graph = to_onnx(stock_model(trained), _facts(trained) | sizes)
    path = output_folder(output, trained.path.with_name("export"), [name]) / name
    write_bytes(path, graph)
    return f"Exported {trained} to {path}. Its metadata holds the class names and the size to resize images to."


def _facts(trained: TrainedModel) -> dict[str, Any]:
    return {"classes": trained.classes, "category_ids": trained.category_ids, "score_threshold": trained.threshold}
