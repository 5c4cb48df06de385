"""Equations 1 and 3, which differ only in their targets, and Equation 5.

Each loss is per image, so that an image's weight does not depend on which others share its pass.
"""

import torch.nn.functional as F
from fvcore.nn import smooth_l1_loss
from torch import Tensor

from ismt.modeling.matching import IGNORED


def detection_loss(
    class_losses: Tensor, deltas: Tensor, target_deltas: Tensor, labels: Tensor, beta: float
) -> tuple[Tensor, Tensor]:
    """The two terms of Equations 1 and 3 for (B, S) samples: (1/N) Σ L_cls over all, (1/N) Σ L_reg over positives."""
    used = labels != IGNORED
    count = used.sum(1).clamp(min=1)
    box_losses = smooth_l1_loss(deltas, target_deltas, beta).sum(2)
    return (class_losses * used).sum(1) / count, (box_losses * (labels >= 0)).sum(1) / count


def class_loss(logits: Tensor, labels: Tensor, focal_gamma: float) -> Tensor:
    """Cross-entropy, or focal loss, of (B, S, K + 1) logits. Background is the last class, as in Detectron2."""
    classes = labels.where(labels >= 0, logits.shape[2] - 1)
    entropy = F.cross_entropy(logits.flatten(0, 1), classes.flatten(), reduction="none").view_as(labels)
    return entropy * (1 - (-entropy).exp()).clamp(min=1e-6) ** focal_gamma if focal_gamma else entropy


def total_loss(labeled: Tensor, unlabeled: Tensor, unlabeled_weight: float) -> Tensor:
    """Equation 5: L = L_l + γ·L_u."""
    return labeled.sum() + unlabeled_weight * unlabeled.sum()
