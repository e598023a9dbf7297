"""The interface of a segmentation head."""

from typing import NamedTuple

from detectron2.layers import ShapeSpec
from torch import Tensor, nn


class HeadOutput(NamedTuple):
    """A head's output for one image scale. H and W are those of its input."""

    logits: Tensor  # (N, K, H, W)
    features: Tensor | None  # (N, C, *feature_size), the input of the scale fusion
    coarse_logits: Tensor | None  # (N, K, H, W)


class Head(nn.Module):
    """Base class of the heads.

    ``forward(x, feature_size=None)`` takes the neck's (N, C, H, W) output and returns a
    `HeadOutput`, whose features are resized to ``feature_size``, or None without one.
    """

    num_classes: int
    output_shape: ShapeSpec  # of the features, before they are resized
    gives_log_probabilities = False  # whether `postprocess_logits` returns log-probabilities

    def postprocess_logits(self, logits: Tensor) -> Tensor:
        """Apply the head's final, parameter-free step to (N, K, H, W) logits.

        It is separate from ``forward`` so that training need not save its output, which may be
        upsampled.
        """
        return logits
