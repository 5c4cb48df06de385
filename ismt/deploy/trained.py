"""Opening a trained model, from its run's folder or from its file alone."""

from pathlib import Path

from ismt.config_files import stored_config
from ismt.errors import UserError
from ismt.storage.checkpoint import load_checkpoint
from ismt.storage.run_folder import find_model

UNTUNED_THRESHOLD = 0.5


class TrainedModel:
    """`threshold` is the least score worth showing, and `threshold_reason` says where it comes from."""

    def __init__(self, run: str | Path) -> None:
        self.path = find_model(Path(run).expanduser())
        self.checkpoint = (
            load_checkpoint(self.path) if self.path.suffix not in (".pkl", ".onnx", ".safetensors") else {}
        )
        if "format_version" not in self.checkpoint:
            raise UserError(f"{self.path} is not a model that `ismt train` saved, such as RUN/model_final.pth.")
        self.cfg = stored_config(self.checkpoint["config"])
        self.cfg.MODEL.WEIGHTS = str(self.path)
        self.classes: list[str] = self.cfg.MODEL.CLASS_NAMES
        self.category_ids: list[int] = self.cfg.MODEL.CATEGORY_IDS
        self.threshold, self.threshold_reason = UNTUNED_THRESHOLD, "the default for a model that was never tested"
        if tested := self.checkpoint["results"].get("latest"):
            self.threshold = tested["score_threshold"]
            self.threshold_reason = f"which did best on the test images at step {tested['iteration']}"

    def __str__(self) -> str:
        return f"{self.path} (step {self.checkpoint['step']} of {self.cfg.SOLVER.MAX_ITER})"
