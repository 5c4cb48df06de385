"""A start for a new FPN that suits the backbone under it.

A pretrained ResNet's stages differ in scale: ResNet-18's last is six times the others. With the stock initialisation
that stage drowns the finer ones in every level of the pyramid, and the detector is slow to find where boxes end.
"""

from collections.abc import Sequence

import torch
from detectron2.evaluation import inference_context
from torch import Tensor

from ismt.modeling.meta_arch import InteractiveRCNN

SPREAD = 0.5


@torch.no_grad()
def calibrate_pyramid(model: InteractiveRCNN, images: Sequence[Tensor]) -> None:
    """Scale and shift each lateral convolution, to outputs of mean 0 and deviation SPREAD on these images."""
    fpn = model.backbone
    with inference_context(fpn):
        maps = [fpn.bottom_up((image.to(model.device)[None] - model.pixel_mean) / model.pixel_std) for image in images]
    for name, lateral in zip(reversed(fpn.in_features), fpn.lateral_convs, strict=True):
        if lateral.norm is None:
            cells = torch.cat([of_image[name][0].flatten(1) for of_image in maps], 1)
            lateral.weight *= SPREAD / cells.var(1, correction=0).mean().sqrt().clamp(min=1e-2)
            lateral.bias.copy_(-lateral.weight.flatten(1) @ cells.mean(1))
    model.move_teachers(decay=0)
