"""Interactive Self-Training with Mean Teachers: semi-supervised object detection on Detectron2."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ismt.deploy.predictor import Predictor

__all__ = ["Predictor"]


def __getattr__(name: str) -> type:
    """Import the predictor on first use, since PyTorch takes seconds to load and `ismt --help` must not wait."""
    if name != "Predictor":
        raise AttributeError(f"module 'ismt' has no attribute {name!r}")
    from ismt.deploy.predictor import Predictor

    return Predictor
