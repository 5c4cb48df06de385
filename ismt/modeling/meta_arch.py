"""The detector of the paper's Figure 2: one backbone, FPN and RPN, several student heads, and their teachers.

Images are (3, H, W) tensors of 0 to 255 in INPUT.FORMAT. Boxes are in the pixels of those tensors.
"""

import copy
from collections import ChainMap, defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY, ROI_HEADS_REGISTRY, GeneralizedRCNN, build_backbone
from detectron2.modeling.proposal_generator import build_proposal_generator
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from ismt.errors import UserError
from ismt.modeling import roi_heads, rpn  # noqa: F401  (they register themselves)
from ismt.modeling.convolutions import speed_up_convolutions
from ismt.modeling.ema import live_statistics, move_teacher
from ismt.modeling.lanes import can_halve, halves, in_lanes
from ismt.modeling.matching import Samples, Targets
from ismt.modeling.pooler import PyramidPooler
from ismt.modeling.precision import DTYPES, autocast, fastest_precision
from ismt.modeling.pyramid import Pyramid

T = TypeVar("T")
LOSS_NAMES = ("rpn_cls", "rpn_loc", "cls", "box_reg")
CPU_PIXELS_PER_PASS = 1_000_000
# Weaker detections do not reach the memory, unless the threshold for pseudo boxes is lower still.
LEAST_SIGHTING = 0.05


class Lesson(NamedTuple):
    """An image for the students, with (G, 5) targets for the RPN, and any others for the heads: a set each, or one."""

    image: Tensor
    targets: np.ndarray
    head_targets: Sequence[np.ndarray] = ()
    head_doubts: Sequence[np.ndarray] = ()  # (D, 6) boxes that may be objects, each with its chance and class


@META_ARCH_REGISTRY.register()
class InteractiveRCNN(GeneralizedRCNN):
    """`roi_heads` lists the students. `teacher` holds the averaged copies, under their students' names."""

    def __init__(self, cfg: CfgNode) -> None:
        backbone = build_backbone(cfg)
        shapes = backbone.output_shape()
        if unknown := [name for name in cfg.ISMT.HEADS if name not in ROI_HEADS_REGISTRY]:
            raise UserError(f"ISMT.HEADS names {unknown[0]}, which is not a registered ROI head.")
        super().__init__(
            backbone=backbone,
            proposal_generator=build_proposal_generator(cfg, shapes),
            roi_heads=nn.ModuleList(ROI_HEADS_REGISTRY.get(name)(cfg, shapes) for name in cfg.ISMT.HEADS),
            pixel_mean=cfg.MODEL.PIXEL_MEAN,
            pixel_std=cfg.MODEL.PIXEL_STD,
            input_format=cfg.INPUT.FORMAT,
        )
        self.pooler = PyramidPooler(cfg, shapes)
        self._precision = cfg.MODEL.PRECISION
        self._test_batch = cfg.TEST.IMS_PER_BATCH
        self._least_test_score = cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST
        self._least_pseudo_score = min(LEAST_SIGHTING, cfg.ISMT.SCORE_THRESHOLD)
        speed_up_convolutions(self)
        self.to(memory_format=torch.channels_last)
        averaged = ["backbone", "proposal_generator", "roi_heads"] if cfg.ISMT.EMA_WHOLE_MODEL else ["roi_heads"]
        self.teacher = nn.ModuleDict({name: copy.deepcopy(getattr(self, name)) for name in averaged})
        self.teacher.requires_grad_(False).eval()

    @property
    def precision(self) -> str:
        return fastest_precision(self.device) if self._precision == "auto" else self._precision

    def train(self, mode: bool = True) -> Self:
        """Teachers stay in evaluation mode, so DropBlock never acts on them."""
        super().train(mode)
        self.teacher.eval()
        return self

    def move_teachers(self, decay: float) -> None:
        teacher: list[Tensor] = []
        student: list[Tensor] = []
        for name, average in self.teacher.items():
            part = getattr(self, name)
            pairs = [
                pair for pair in zip(average.parameters(), part.parameters(), strict=True) if pair[1].requires_grad
            ]
            teacher += [pair[0] for pair in pairs] + live_statistics(average)
            student += [pair[1] for pair in pairs] + live_statistics(part)
        move_teacher(teacher, student, decay)

    def forward(self, batched_inputs: Any) -> Any:
        """In training, the students' losses (N, 4) on N lessons, as in LOSS_NAMES. Otherwise as the stock model."""
        if not self.training:
            return self.inference(batched_inputs)
        groups = group([lesson.image for lesson in batched_inputs], is_upright)
        with autocast(self.device, DTYPES[self.precision]):
            losses = [self._losses([batched_inputs[i] for i in members]) for members in groups]
        return torch.cat(losses)[
            torch.from_numpy(np.argsort(np.concatenate(groups))).to(self.device, non_blocking=True)
        ]

    def _losses(self, lessons: list[Lesson]) -> Tensor:
        pyramid = self._pyramid(self.backbone, [lesson.image for lesson in lessons])
        targets = [Targets.upload(lesson.targets, self.device) for lesson in lessons]
        rpn_losses = torch.stack(self.proposal_generator.image_losses(pyramid, targets), 1)
        return torch.cat([rpn_losses, self._head_losses(pyramid, lessons, targets)], 1)

    def _head_losses(self, pyramid: Pyramid, lessons: list[Lesson], shared: list[Targets]) -> Tensor:
        """The heads' mean losses (B, 2). Regions are drawn and pooled once for each distinct set of targets."""
        own = [[Targets.upload(rows, self.device) for rows in lesson.head_targets] for lesson in lessons]
        sets = [per_head or [common] for per_head, common in zip(own, shared, strict=True)]
        counts = [len(of_image) for of_image in sets]
        image = pyramid.upload(np.repeat(range(len(sets)), counts).tolist())
        proposals = self.proposal_generator.propose(pyramid, training=True)
        samples = self.roi_heads[0].draw(proposals[image], [targets for of_image in sets for targets in of_image])
        pooled = self.pooler.pool(pyramid, [boxes.flatten(0, 1) for boxes in samples.boxes.split(counts)])
        pooled_sets = pooled.split(samples.boxes.shape[1])
        places = [range(end - count, end) for end, count in zip(accumulate(counts), counts, strict=True)]
        losses = []
        for k, head in enumerate(self.roi_heads):
            chosen = [of_head(of_image, k) for of_image in places]
            index = pyramid.upload(chosen)
            features = torch.cat([pooled_sets[i] for i in chosen])
            taught = [not lesson.head_targets or len(of_head(lesson.head_targets, k)) > 0 for lesson in lessons]
            doubts = [of_head(lesson.head_doubts, k) if lesson.head_doubts else None for lesson in lessons]
            terms = head.image_losses(features, Samples(*(part[index] for part in samples)), doubts)
            losses.append(torch.stack(terms, 1) * pyramid.upload(taught)[:, None])
        return torch.stack(losses).mean(0)

    def detect(self, images: Sequence[Tensor]) -> list[list[np.ndarray]]:
        """For each image, a list of one (n, 6) array: the tested teacher's detections.

        Only images of one padded size share a pass, so that none is affected by its neighbours.
        """
        return self._detect(images, group(images, self._padded), 1, self._least_test_score, lanes=1)

    def label(self, images: Sequence[Tensor]) -> list[list[np.ndarray]]:
        """For each image, every teacher's detections, from which pseudo labels are made."""
        parts = halves(images) if can_halve(self.device, len(images)) else [list(range(len(images)))]
        groups = [[part[i] for i in alike] for part in parts for alike in group([images[i] for i in part], is_upright)]
        return self._detect(images, groups, len(self.roi_heads), self._least_pseudo_score, lanes=len(parts))

    def _detect(
        self, images: Sequence[Tensor], groups: list[list[int]], teachers: int, least_score: float, lanes: int
    ) -> list[list[np.ndarray]]:
        backbone, proposer, heads = (
            getattr(self.teacher if name in self.teacher else self, name)
            for name in ("backbone", "proposal_generator", "roi_heads")
        )

        def one_pass(members: list[int]) -> dict[int, list[np.ndarray]]:
            with torch.no_grad(), autocast(self.device, DTYPES[self.precision]):
                pyramid = self._pyramid(backbone, [images[i] for i in members])
                proposals = proposer.propose(pyramid, training=False)
                pooled = self.pooler.pool(pyramid, list(proposals))
                per_head = [head.detect(pooled, proposals, pyramid, least_score) for head in heads[:teachers]]
            return {i: [head[place] for head in per_head] for place, i in enumerate(members)}

        was_training = backbone.training
        backbone.eval()
        passes = [part for whole in groups for part in self._passes(whole, images[whole[0]])]
        found = ChainMap(*(in_lanes(one_pass, passes, lanes) if lanes > 1 else map(one_pass, passes)))
        backbone.train(was_training)
        return [found[i] for i in range(len(images))]

    def images_per_pass(self, image: Tensor) -> int:
        """How many images of this size the teachers take at once. A CPU gains nothing from more pixels."""
        most = CPU_PIXELS_PER_PASS // image[0].numel() if self.device.type == "cpu" else self._test_batch
        return max(1, min(most, self._test_batch))

    def _passes(self, members: list[int], image: Tensor) -> list[list[int]]:
        size = self.images_per_pass(image)
        return [members[start : start + size] for start in range(0, len(members), size)]

    def inference(self, batched_inputs: list[dict[str, Any]], do_postprocess: bool = True) -> list[Any]:
        """The first teacher's detections, with the stock model's inputs and outputs."""
        images = [inputs["image"] for inputs in batched_inputs]
        sizes = [tuple(image.shape[1:]) for image in images]
        results = [
            Instances(size, pred_boxes=Boxes(rows[:, :4]), scores=rows[:, 4], pred_classes=rows[:, 5].long())
            for size, rows in zip(sizes, (torch.from_numpy(found) for (found,) in self.detect(images)), strict=True)
        ]
        return self._postprocess(results, batched_inputs, sizes) if do_postprocess else results

    def _padded(self, height: int, width: int) -> tuple[int, int]:
        stride = self.backbone.size_divisibility
        return height + -height % stride, width + -width % stride

    def batch(self, images: list[Tensor]) -> Tensor:
        """The images, normalised and padded to one channels-last tensor on the model's device."""
        padded = self._padded(max(image.shape[1] for image in images), max(image.shape[2] for image in images))
        batch = torch.zeros(len(images), *padded, 3, device=self.device).permute(0, 3, 1, 2)
        for slot, image in zip(batch, images, strict=True):
            pixels = image.to(self.device, non_blocking=True)
            slot[:, : image.shape[1], : image.shape[2]] = (pixels - self.pixel_mean) / self.pixel_std
        return batch

    def _pyramid(self, backbone: nn.Module, images: list[Tensor]) -> Pyramid:
        return Pyramid(backbone(self.batch(images)), [(image.shape[1], image.shape[2]) for image in images])


def of_head(sets: Sequence[T], head: int) -> T:
    """A head's own set, or the one that all share."""
    return sets[head % len(sets)]


def group(images: Sequence[Tensor], key: Callable[[int, int], Hashable]) -> list[list[int]]:
    """The positions of images whose height and width give the same key."""
    groups = defaultdict(list)
    for position, image in enumerate(images):
        groups[key(*image.shape[1:])].append(position)
    return list(groups.values())


def is_upright(height: int, width: int) -> bool:
    """Upright and wide images go through the backbone apart, so that little of a batch is padding."""
    return height > width
