"""Tracing a stock Faster R-CNN into an ONNX graph. docs/deploy.md describes its input and outputs."""

import io
import json
import warnings
from typing import Any

import torch
from detectron2.modeling import GeneralizedRCNN
from torch import Tensor, nn

from ismt.errors import UserError

# The first in which RoiAlign can align its samples as Detectron2 does.
OPSET = 16
OUTPUTS = ["boxes", "scores", "classes"]


class TensorsOnly(nn.Module):
    """From one (H, W, 3) uint8 RGB image to boxes (n, 4) in its pixels, scores (n,) and class indices (n,)."""

    def __init__(self, model: GeneralizedRCNN) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        channels = image.float().permute(2, 0, 1)
        if self.model.input_format == "BGR":
            channels = channels[[2, 1, 0]]
        (found,) = self.model.inference([{"image": channels}], do_postprocess=False)
        kept = found.pred_boxes.nonempty()
        return found.pred_boxes.tensor[kept], found.scores[kept], found.pred_classes[kept]


def to_onnx(model: GeneralizedRCNN, metadata: dict[str, Any]) -> bytes:
    """The graph, for images of any size. Each value of `metadata` is stored in it as JSON."""
    try:
        import onnx
    except ImportError:
        raise UserError("Exporting to ONNX needs the onnx package. Install it with: pip install onnx") from None
    example = torch.randint(256, (150, 200, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    axes = {"image": {0: "height", 1: "width"}} | {name: {0: "detections"} for name in OUTPUTS}
    traced: Any = io.BytesIO()
    # The newer exporter fails on shapes that depend on the data. This one warns of every assertion in Detectron2.
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            TensorsOnly(model).eval(), (example,), traced, dynamo=False, opset_version=OPSET,
            input_names=["image"], output_names=OUTPUTS, dynamic_axes=axes,
        )  # fmt: skip
    graph = onnx.load_from_string(traced.getvalue())
    for node in graph.graph.node:
        # Detectron2 splits a batch's results by image, which would pin the number of proposals to the example's.
        if node.op_type == "Split" and len(node.output) == 1:
            node.CopyFrom(onnx.helper.make_node("Identity", node.input[:1], node.output, node.name))
    onnx.helper.set_model_props(graph, {key: json.dumps(value) for key, value in metadata.items()})
    return graph.SerializeToString()
