"""Mean teachers (section 3.4)."""

import torch
from torch import Tensor, nn


@torch.no_grad()
def move_teacher(teacher: list[Tensor], student: list[Tensor], decay: float) -> None:
    """Equation 4: θ′ ← α·θ′ + (1 − α)·θ."""
    torch._foreach_lerp_(teacher, student, 1 - decay)


def live_statistics(module: nn.Module) -> list[Tensor]:
    """The buffers that a training pass changes: BatchNorm's running means and variances."""
    norms = [part for part in module.modules() if isinstance(part, nn.modules.batchnorm._BatchNorm)]
    return [buffer for norm in norms for buffer in norm.buffers() if buffer.is_floating_point()]
