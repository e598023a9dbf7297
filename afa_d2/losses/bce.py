"""Binary cross-entropy against class indices, without a one-hot tensor."""

import torch.nn.functional as F
from torch import Tensor


def binary_cross_entropy(
    logits: Tensor, labels: Tensor, valid: Tensor, positive_weights: Tensor | None = None
) -> Tensor:
    """Return the sigmoid cross-entropy with one-hot labels, summed over classes and pixels.

    Args:
        logits: (N, K, H, W), float32.
        labels: (N, 1, H, W), int64, in [0, K) everywhere.
        valid: (N, 1, H, W), 1.0 for labelled pixels and 0.0 for ignored ones.
        positive_weights: (K,), the weight of each class's positive term, like PyTorch's
            ``pos_weight``.
    """
    target_logits = logits.gather(1, labels)
    pixel_losses = F.softplus(logits).sum(1, keepdim=True) - target_logits
    if positive_weights is not None:
        pixel_losses = pixel_losses + (positive_weights[labels] - 1) * F.softplus(-target_logits)
    return (pixel_losses * valid).sum()
