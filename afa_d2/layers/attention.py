"""Spatial and channel attention (Eq. 1 and 2 of the AFA paper)."""

import torch
from torch import Tensor, nn

from .conv import ConvNormAct
from .norm import BatchNorm, Norm

CHANNEL_NORMS = ("none", "batch")


class SpatialScore(nn.Module):
    """A score per pixel from two 3×3 convolutions: (N, C, H, W) → (N, 1, H, W)."""

    def __init__(
        self, channels: int, negative_slope: float = 0.0, width: int = 0, norm: Norm = BatchNorm
    ) -> None:
        """
        Args:
            channels: C, of the input.
            negative_slope: slope of the leaky ReLU; 0 selects ReLU.
            width: hidden channels; 0 uses ``channels``.
            norm: builds a normalization layer from a channel count.
        """
        super().__init__()
        self.width = width or channels
        self.layers = nn.Sequential(
            ConvNormAct(channels, self.width, 3, negative_slope, norm=norm),
            ConvNormAct(self.width, self.width, 3, negative_slope, norm=norm),
            nn.Conv2d(self.width, 1, 1, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)


class SpatialAttention(SpatialScore):
    """Spatial attention (Eq. 1): (N, C, H, W) → (N, 1, H, W) in [0, 1]."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).sigmoid()


class GlobalPools(nn.Module):
    """(N, C, H, W) → each channel's maximum and mean, both (N, C, 1, 1)."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x.amax((2, 3), keepdim=True), x.mean((2, 3), keepdim=True)


class ChannelAttention(nn.Module):
    """Channel attention (Eq. 2): (N, C, H, W) → (N, C, 1, 1) in [0, 1]."""

    def __init__(
        self,
        channels: int,
        negative_slope: float = 0.0,
        norm: str | Norm = "none",
        out_channels: int = 0,
    ) -> None:
        """
        Args:
            channels: C, of the input.
            negative_slope: slope of the leaky ReLU; 0 selects ReLU.
            norm: the normalization in the bottleneck: "none" as in the paper, "batch" as in the
                authors' code, or a factory. Batch norm is called separately on the maxima and the
                means but has one set of running statistics, so training and inference differ.
            out_channels: channels of the output; 0 uses ``channels``.
        """
        super().__init__()
        build_norm: Norm
        if not isinstance(norm, str):
            build_norm = norm
        elif norm == "batch":
            build_norm = BatchNorm
        elif norm == "none":
            build_norm = nn.Identity
        else:
            raise ValueError(f"norm must be one of {CHANNEL_NORMS} or a callable, got {norm!r}.")
        hidden_channels = max(channels // 16, 1)
        self.pools = GlobalPools()
        self.squeeze = ConvNormAct(
            channels, hidden_channels, 1, negative_slope, bias=norm == "none", norm=build_norm
        )
        self.expand = nn.Conv2d(hidden_channels, out_channels or channels, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        maximum, mean = self.pools(x)
        return torch.sigmoid(self.expand(self.squeeze(maximum)) + self.expand(self.squeeze(mean)))
