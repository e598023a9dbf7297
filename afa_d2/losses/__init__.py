"""Losses on (N, K, H, W) logits."""

from .bce import binary_cross_entropy
from .rmi import region_mutual_information
from .softmax import softmax_loss

__all__ = ["binary_cross_entropy", "region_mutual_information", "softmax_loss"]
