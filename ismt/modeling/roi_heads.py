"""ROI heads of different structure (section 3.3). Each reads pooled features, so that several can share a pooling."""

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.layers import Conv2d, ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY, FastRCNNOutputLayers, ROIHeads
from detectron2.modeling.backbone.resnet import BottleneckBlock
from detectron2.modeling.roi_heads.box_head import FastRCNNConvFCHead
from fvcore.nn.weight_init import c2_msra_fill
from torch import Tensor, nn
from torchvision.ops import batched_nms

from ismt.modeling.dropblock import DropBlock
from ismt.modeling.losses import class_loss, detection_loss
from ismt.modeling.matching import Samples, Targets, class_chances, draw_samples
from ismt.modeling.precision import autocast
from ismt.modeling.pyramid import Pyramid


class PooledROIHeads(ROIHeads):
    """DropBlock, a box head that subclasses build, and the stock output layers."""

    def __init__(self, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> None:
        super().__init__(**ROIHeads.from_config(cfg))
        side = cfg.MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION
        channels = input_shape[cfg.MODEL.ROI_HEADS.IN_FEATURES[0]].channels
        self.focal_gamma = cfg.ISMT.FOCAL_GAMMA
        self.share_regression = cfg.ISMT.SHARE_REGRESSION
        self.dropblock = DropBlock(cfg.ISMT.DROPBLOCK_RATE, cfg.ISMT.DROPBLOCK_SIZE, side)
        self.box_head, outputs = self.build_box_head(cfg, ShapeSpec(channels=channels, height=side, width=side))
        self.box_predictor = FastRCNNOutputLayers(cfg, ShapeSpec(channels=outputs))

    def build_box_head(self, cfg: CfgNode, pooled: ShapeSpec) -> tuple[nn.Module, int]:
        """The layers from pooled features to one vector a region, and that vector's length."""
        raise NotImplementedError

    def forward(self, pooled: Tensor, images: int) -> tuple[Tensor, Tensor]:
        """Class logits (B, S, K + 1) and box deltas (B, S, K, 4), in fp32."""
        kept = self.dropblock(pooled)
        if kept.requires_grad:  # a flattening layer returns the other layout, which would slow every later operator
            kept.register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last))
        hidden = self.box_head(kept)
        with autocast(pooled.device, torch.float32):
            logits, deltas = self.box_predictor(hidden.float())
        return logits.unflatten(0, (images, -1)), deltas.view(images, -1, self.num_classes, 4)

    def draw(self, proposals: Tensor, targets: list[Targets]) -> Samples:
        """Sample regions to train on from (B, P, 4) proposals and the target boxes themselves."""
        if self.proposal_append_gt:
            proposals = torch.cat([proposals, nn.utils.rnn.pad_sequence([t.boxes for t in targets], True)], 1)
        return draw_samples(
            proposals.transpose(1, 2).contiguous(), targets, self.proposal_matcher,
            self.box_predictor.box2box_transform, self.batch_size_per_image, self.positive_fraction,
        )  # fmt: skip

    def image_losses(self, pooled: Tensor, samples: Samples, doubts: list[np.ndarray | None]) -> tuple[Tensor, Tensor]:
        """Each image's class and box losses, for the regions that `draw` gave."""
        labels, predictor = samples.labels, self.box_predictor
        logits, deltas = self(pooled, len(labels))
        if not self.share_regression:
            deltas = deltas.take_along_dim(labels.clamp(min=0)[..., None, None], 2)
        chances = class_chances(samples, doubts, self.num_classes, self.proposal_matcher)
        class_losses = class_loss(logits, chances, self.focal_gamma)
        cls, box = detection_loss(class_losses, deltas, samples.deltas, labels, predictor.smooth_l1_beta)
        return cls, box * predictor.loss_weight.get("loss_box_reg", 1.0)

    def detect(self, pooled: Tensor, proposals: Tensor, pyramid: Pyramid, least_score: float) -> list[np.ndarray]:
        """Each image's detections, best first, as (n, 6) rows of x0, y0, x1, y1, score and class."""
        predictor = self.box_predictor
        logits, deltas = self(pooled, len(proposals))
        scores = logits.softmax(2)[..., :-1]
        real = (proposals[..., 2:3] > proposals[..., :1]) & deltas.isfinite().all(3)
        image, region, category = ((scores > least_score) & real).nonzero().unbind(1)
        boxes = predictor.box2box_transform.apply_deltas(deltas[image, region, category], proposals[image, region])
        columns = [pyramid.clip(boxes, image), scores[image, region, category], category, image]
        rows = torch.column_stack(columns).cpu().numpy()
        kept = []
        for index in range(len(proposals)):
            found = rows[rows[:, 6] == index, :6]
            tensor = torch.from_numpy(found)
            best = batched_nms(tensor[:, :4], tensor[:, 4], tensor[:, 5], predictor.test_nms_thresh).numpy()
            kept.append(found[best[: predictor.test_topk_per_image]])
        return kept


@ROI_HEADS_REGISTRY.register()
class FCROIHeads(PooledROIHeads):
    """The stock head of MODEL.ROI_BOX_HEAD, with the stock parameter names: two fully connected layers."""

    def build_box_head(self, cfg: CfgNode, pooled: ShapeSpec) -> tuple[nn.Module, int]:
        head = FastRCNNConvFCHead(cfg, pooled)
        return head, head.output_shape.channels


@ROI_HEADS_REGISTRY.register()
class ConvROIHeads(PooledROIHeads):
    """A 1×1 convolution to half the channels, two 3×3 convolutions and one fully connected layer."""

    def build_box_head(self, cfg: CfgNode, pooled: ShapeSpec) -> tuple[nn.Module, int]:
        width, outputs = pooled.channels // 2, cfg.MODEL.ROI_BOX_HEAD.FC_DIM
        narrow = Conv2d(pooled.channels, width, 1, activation=nn.ReLU(inplace=True))
        c2_msra_fill(narrow)
        shape = ShapeSpec(channels=width, height=pooled.height, width=pooled.width)
        return nn.Sequential(narrow, FastRCNNConvFCHead(shape, conv_dims=[width] * 2, fc_dims=[outputs])), outputs


@ROI_HEADS_REGISTRY.register()
class ResidualROIHeads(PooledROIHeads):
    """Two bottleneck blocks, the second at stride 2, averaged over a 2×2 grid."""

    def build_box_head(self, cfg: CfgNode, pooled: ShapeSpec) -> tuple[nn.Module, int]:
        channels = pooled.channels
        blocks = [
            BottleneckBlock(channels, channels * stride, bottleneck_channels=channels // 2, stride=stride, norm="")
            for stride in (1, 2)
        ]
        return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(2), nn.Flatten()), channels * 8
