"""Scale-space rendering (SSR): fusing scales as volume rendering fuses samples along a ray."""

import torch
from torch import Tensor

from .attention import SpatialScore


class Density(SpatialScore):
    """Predicts a scale's density: (N, C, H, W) → (N, 1, H, W), float32, non-negative."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).float().abs()


def render_weight(density: Tensor, optical_depth: Tensor) -> Tensor:
    """Return the weight of one scale in the rendered pixel (Eq. 6).

    Args:
        density: (N, 1, H, W), the scale's density, non-negative.
        optical_depth: the sum of the densities of all coarser scales, broadcastable to ``density``.

    Returns:
        (N, 1, H, W). The weights of all scales sum to at most 1.
    """
    return -torch.expm1(-density) * torch.exp(-optical_depth)
