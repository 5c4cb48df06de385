"""Equations 1 and 3, which differ only in their targets, and Equation 5.

Each loss is per image, so that an image's weight does not depend on which others share its pass.
"""

from fvcore.nn import smooth_l1_loss
from torch import Tensor

from ismt.modeling.matching import IGNORED


def detection_loss(
    class_losses: Tensor, deltas: Tensor, target_deltas: Tensor, labels: Tensor, beta: float
) -> tuple[Tensor, Tensor]:
    """The two terms of Equations 1 and 3 for (B, S) samples: (1/N) Σ L_cls over all, (1/N) Σ L_reg over positives.

    `deltas` is (B, S, R, 4): L_reg is the mean over the R regressors that learn from a sample.
    """
    used = labels != IGNORED
    count = used.sum(1).clamp(min=1)
    box_losses = smooth_l1_loss(deltas, target_deltas[:, :, None], beta).sum(3).mean(2)
    return (class_losses * used).sum(1) / count, (box_losses * (labels >= 0)).sum(1) / count


def class_loss(logits: Tensor, chances: Tensor, focal_gamma: float) -> Tensor:
    """Cross-entropy, or focal loss, of (B, S, K + 1) logits against the chances that they should give."""
    entropy = -(chances * logits.log_softmax(2)).sum(2)
    return entropy * (1 - (-entropy).exp()).clamp(min=1e-6) ** focal_gamma if focal_gamma else entropy


def total_loss(labeled: Tensor, unlabeled: Tensor, unlabeled_weight: float) -> Tensor:
    """Equation 5: L = L_l + γ·L_u."""
    return labeled.sum() + unlabeled_weight * unlabeled.sum()
