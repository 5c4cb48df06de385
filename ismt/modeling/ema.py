"""Mean teachers (section 3.4)."""

import torch
from torch import Tensor, nn


@torch.no_grad()
def move_teacher(teacher: list[Tensor], student: list[Tensor], decay: float) -> None:
    """Equation 4: θ′ ← α·θ′ + (1 − α)·θ."""
    torch._foreach_lerp_(teacher, student, 1 - decay)


def burn_in_decay(decay: float, step: int) -> float:
    """α during the burn-in. It rises from 0, so that a teacher soon forgets its random start, and stops at 0.99."""
    return min(decay, 0.99, step / (step + 10))


def live_statistics(module: nn.Module) -> list[Tensor]:
    """The buffers that a training pass changes: BatchNorm's running means and variances."""
    norms = [part for part in module.modules() if isinstance(part, nn.modules.batchnorm._BatchNorm)]
    return [buffer for norm in norms for buffer in norm.buffers() if buffer.is_floating_point()]
