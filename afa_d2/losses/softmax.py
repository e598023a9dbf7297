"""Cross-entropy, online hard example mining (OHEM) and Dice, computed from one softmax."""

import torch
from torch import Tensor, distributed

from ..layers.sync_batch_norm import get_world_size

# OHEM keeps the pixels whose target class has at most this probability,
_OHEM_THRESHOLD = 0.7
# and at least this fraction of all pixels.
_OHEM_MIN_FRACTION = 1 / 16
# The float32 values in [0.5, 1) are 2²³ consecutive bit patterns: two digits in base `_RADIX`.
_BITS_OF_ONE_HALF = 0x3F000000
_RADIX = 4096


def softmax_loss(
    logits: Tensor,
    labels: Tensor,
    valid: Tensor,
    ce: float = 1.0,
    ohem: float = 0.0,
    dice: float = 0.0,
    class_weights: Tensor | None = None,
) -> Tensor:
    """Return the weighted sum of cross-entropy, OHEM and Dice over the batch of all ranks.

    Every rank gets the same value, and the mean of the ranks' gradients is its gradient. The loss
    is 0 if no pixel is valid.

    Args:
        logits: (N, K, H, W), float32.
        labels: (N, 1, H, W), int64, in [0, K) everywhere.
        valid: (N, 1, H, W), 1.0 for labelled pixels and 0.0 for ignored ones.
        ce: the weight of the mean cross-entropy.
        ohem: the weight of the mean cross-entropy of the hard pixels.
        dice: the weight of the class mean of 1 − (2Σpg + 1) / (Σp + Σg + 1).
        class_weights: (K,), the weight of each class's pixels in the ``ce`` term.
    """
    num_classes = logits.shape[1]
    log_probabilities = logits.log_softmax(1)
    pixel_losses = -log_probabilities.gather(1, labels)
    target_probabilities = torch.exp(-pixel_losses)
    total = logits.new_zeros(())
    if ce:
        weights = valid if class_weights is None else valid * class_weights[labels]
        total = total + ce * _compute_weighted_mean(pixel_losses, weights)
    if ohem:
        hard_mask = _select_hard_pixels(target_probabilities.detach(), valid)
        total = total + ohem * _compute_weighted_mean(pixel_losses, hard_mask)
    if dice:
        intersection = _sum_by_class(target_probabilities * valid, labels, num_classes)
        target_area = _sum_by_class(valid, labels, num_classes)
        predicted_area = (log_probabilities.exp().flatten(2) @ valid.flatten(2).mT).sum((0, 2))
        local_sums = torch.stack([intersection, predicted_area + target_area])
        intersection, total_area = _sum_over_ranks(local_sums)
        total = total + dice * (1 - (2 * intersection + 1) / (total_area + 1)).mean()
    return total


def _compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    local_sums = torch.stack([(values * weights).sum(), weights.sum()])
    total, total_weight = _sum_over_ranks(local_sums)
    return total / total_weight.clamp(min=1)


def _sum_by_class(values: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    """(N, 1, H, W) → (K,)."""
    # Sum each row first: a single float32 accumulator loses precision over a whole batch.
    row_sums = values.new_zeros(*values.shape[:3], num_classes)
    return row_sums.scatter_add(3, labels, values).sum((0, 1, 2))


def _sum_over_ranks(x: Tensor) -> Tensor:
    """Return the all-reduced sum, with its gradient scaled to cancel DDP's averaging."""
    if get_world_size() == 1:
        return x
    total = x.detach().clone()
    distributed.all_reduce(total)
    return total + get_world_size() * (x - x.detach())


def _select_hard_pixels(target_probabilities: Tensor, valid: Tensor) -> Tensor:
    """Return 1.0 for the valid pixels below `_OHEM_THRESHOLD` or among the lowest of all ranks."""
    # A two-pass radix select on the float32 bit patterns finds the k-th lowest probability. Unlike
    # kthvalue, it needs no host synchronization, and its histograms can be all-reduced.
    bits = target_probabilities.float().clamp(min=_OHEM_THRESHOLD).view(torch.int32)
    keys = (bits - _BITS_OF_ONE_HALF).double()
    valid_keys = torch.where(valid > 0, keys, _RADIX**2 - 1)  # ignored pixels sort last
    threshold_key = keys.new_zeros(())
    remaining_count = None
    for bin_width in (_RADIX, 1):
        digits = (valid_keys - threshold_key + 0.5) / bin_width
        histogram = _sum_over_ranks(digits.histc(_RADIX, 0, _RADIX))
        if remaining_count is None:
            remaining_count = (histogram.sum() * _OHEM_MIN_FRACTION).floor()
        is_below_threshold = histogram.cumsum(0) < remaining_count
        threshold_key = threshold_key + bin_width * is_below_threshold.sum()
        remaining_count = remaining_count - (histogram * is_below_threshold).sum()
    return valid * ((keys <= threshold_key) | (target_probabilities <= _OHEM_THRESHOLD))
