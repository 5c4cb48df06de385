"""The stock RPN's results, for a whole batch at once and with a backward pass over the sampled anchors alone."""

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import PROPOSAL_GENERATOR_REGISTRY
from detectron2.modeling.proposal_generator import RPN
from torch import Tensor
from torchvision.ops import batched_nms

from ismt.modeling.losses import detection_loss
from ismt.modeling.matching import Targets, draw_samples, reached_iou
from ismt.modeling.precision import autocast
from ismt.modeling.pyramid import Pyramid


@PROPOSAL_GENERATOR_REGISTRY.register()
class BatchedRPN(RPN):
    def __init__(self, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> None:
        super().__init__(cfg, input_shape)
        self.learns_iou = cfg.ISMT.RPN_LEARNS_IOU

    def anchors(self, pyramid: Pyramid) -> list[Tensor]:
        return [level.tensor for level in self.anchor_generator([pyramid.maps[name] for name in self.in_features])]

    @torch.no_grad()
    def propose(self, pyramid: Pyramid, training: bool) -> Tensor:
        """(B, P, 4) proposals, best first. An image with fewer than P is padded with empty boxes."""
        boxes, scores, levels = self._best_of_each_level(pyramid, self.pre_nms_topk[training])
        usable = (boxes[..., 2:] - boxes[..., :2] > self.min_box_size).all(2) & scores.isfinite()
        boxes, scores = boxes.where(usable[..., None], 0), scores.where(usable, -torch.inf)
        kept = [
            boxes[i][batched_nms(boxes[i], scores[i], levels, self.nms_thresh)[: self.post_nms_topk[training]]]
            for i in range(len(boxes))
        ]
        return torch.nn.utils.rnn.pad_sequence(kept, batch_first=True)

    def _best_of_each_level(self, pyramid: Pyramid, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Boxes (B, N, 4), scores (B, N) and levels (N,). Only these anchors are decoded."""
        parts = []
        for level, (anchors, name) in enumerate(zip(self.anchors(pyramid), self.in_features, strict=True)):
            logits, deltas = self._outputs(self.rpn_head.conv(pyramid.maps[name]).permute(0, 2, 3, 1))
            scores, best = logits.flatten(1).topk(min(count, len(anchors)))
            deltas = deltas.flatten(1, 3).gather(1, best[..., None].expand(-1, -1, 4))
            parts.append((anchors[best], deltas, scores, torch.full_like(best, level)))
        anchors, deltas, scores, levels = (torch.cat(part, 1) for part in zip(*parts, strict=True))
        boxes = self.box2box_transform.apply_deltas(deltas.flatten(0, 1), anchors.flatten(0, 1))
        image = torch.arange(len(scores), device=scores.device)[:, None]
        return pyramid.clip(boxes.view_as(anchors), image), scores, levels[0]

    def image_losses(self, pyramid: Pyramid, targets: list[Targets]) -> tuple[Tensor, Tensor]:
        """Each image's objectness and box losses."""
        anchors = torch.cat(self.anchors(pyramid)).T.contiguous().expand(len(targets), -1, -1)
        samples = draw_samples(
            anchors, targets, self.anchor_matcher, self.box2box_transform, self.batch_size_per_image,
            self.positive_fraction,
        )  # fmt: skip
        logits, deltas = self.predict_at(pyramid, samples.positions)
        quality = reached_iou(deltas, samples.deltas, self.box2box_transform) if self.learns_iou else 1.0
        objectness = F.binary_cross_entropy_with_logits(logits, (samples.labels >= 0) * quality, reduction="none")
        cls, loc = detection_loss(objectness, deltas[:, :, None], samples.deltas, samples.labels, self.smooth_l1_beta)
        return cls * self.loss_weight["loss_rpn_cls"], loc * self.loss_weight["loss_rpn_loc"]

    def predict_at(self, pyramid: Pyramid, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The head's logits (B, S) and deltas (B, S, 4) for the anchors at `positions`, from their 3×3 cells."""
        head, per_cell = self.rpn_head, self.anchor_generator.num_anchors[0]
        patches = self._patches(pyramid, positions // per_cell)
        hidden = F.linear(patches, head.conv.weight.permute(0, 2, 3, 1).flatten(1), head.conv.bias).relu()
        logits, deltas = self._outputs(hidden)
        shape = (positions % per_cell)[..., None]
        return logits.take_along_dim(shape, 2)[..., 0], deltas.take_along_dim(shape[..., None], 2)[..., 0, :]

    def _outputs(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Logits (..., A) and deltas (..., A, 4) of (..., C) cells. In fp32, as in bf16 most scores would tie."""
        layers = self.rpn_head.objectness_logits, self.rpn_head.anchor_deltas
        weight, bias = torch.cat([layer.weight for layer in layers]), torch.cat([layer.bias for layer in layers])
        with autocast(hidden.device, torch.float32):
            logits, deltas = F.linear(hidden.float(), weight.flatten(1), bias).tensor_split([len(bias) // 5], -1)
        return logits, deltas.unflatten(-1, (-1, 4))

    def _patches(self, pyramid: Pyramid, cells: Tensor) -> Tensor:
        """(B, S, 9·C) features around cells that are counted over an image's levels; zero beyond a map's edge."""
        sizes = pyramid.upload([pyramid.maps[name][0, 0].numel() for name in self.in_features])
        level = torch.bucketize(cells, sizes.cumsum(0), right=True)
        cells = cells - (sizes.cumsum(0) - sizes)[level]
        image = torch.arange(len(cells), device=cells.device)[:, None]
        start, height, width = (part[..., None] for part in pyramid.locate(self.in_features, level, image))
        tap = torch.arange(9, device=cells.device)
        y, x = cells[..., None] // width + tap // 3 - 1, cells[..., None] % width + tap % 3 - 1
        inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        return (F.embedding((start + y * width + x) * inside, pyramid.table) * inside[..., None]).flatten(2)
