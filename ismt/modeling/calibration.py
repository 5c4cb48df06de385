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
        per_image = [moments(fpn.bottom_up(model.batch([image]))) for image in images]
    for name, lateral in zip(reversed(fpn.in_features), fpn.lateral_convs, strict=True):
        if lateral.norm is None:
            mean, square = torch.stack([of_image[name] for of_image in per_image]).mean(0)
            lateral.weight *= SPREAD / (square - mean**2).mean().clamp(min=1e-4).sqrt()
            lateral.bias.copy_(-lateral.weight.flatten(1) @ mean)
    model.move_teachers(decay=0)


def moments(maps: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each channel's mean and mean square, (2, C)."""
    return {name: torch.stack([x.mean((0, 2, 3)), x.square().mean((0, 2, 3))]) for name, x in maps.items()}
