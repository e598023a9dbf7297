"""Bilinear resizing and upsampling."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true


def resize(x: Tensor, size: Sequence[int]) -> Tensor:
    """Resize bilinearly, without aligned corners or antialiasing.

    Args:
        x: (N, C, H, W). It is returned without a copy if it has ``size`` already.
        size: the output's height and width.
    """
    pairs = zip(x.shape[2:], size, strict=True)
    if not torch.jit.is_tracing() and all(statically_known_true(old == new) for old, new in pairs):
        return x
    # CUDA's autocast resizes in float32, which the backward pass needs for its atomic adds.
    return F.interpolate(x, tuple(size), mode="bilinear", align_corners=False).to(x.dtype)


def upsample_fading(x: Tensor, factor: int) -> Tensor:
    """Upsample bilinearly with zero padding.

    This equals the authors' fixed transposed convolution with a bilinear kernel of size 2·factor.
    It differs from `resize` only in the outer factor/2 pixels, which fade to half their value.

    Args:
        x: (N, C, H, W).
        factor: an even number.

    Returns:
        (N, C, factor·H, factor·W).
    """
    height = x.shape[2] * factor
    width = x.shape[3] * factor
    upsampled = resize(x, (height, width))

    def compute_border_weights(length: int) -> Tensor:
        centers = torch.arange(length, device=x.device) + 0.5
        return (0.5 + torch.minimum(centers, length - centers) / factor).clamp(max=1)

    weights = torch.outer(compute_border_weights(height), compute_border_weights(width))
    return upsampled.mul_(weights.to(x.dtype))


class LearnedUpsample(nn.ConvTranspose2d):
    """Doubles height and width with a trainable depthwise filter, initialized as bilinear."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 4, stride=2, padding=1, groups=channels, bias=False)

    def reset_parameters(self) -> None:
        ramp = torch.tensor([0.25, 0.75, 0.75, 0.25])
        with torch.no_grad():
            self.weight.copy_(torch.outer(ramp, ramp))
