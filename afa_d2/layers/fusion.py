"""Attentive feature aggregation: the fusion nodes."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from .attention import ChannelAttention, SpatialAttention
from .norm import BatchNorm, Norm


class Gate(nn.Module):
    """Eq. 3: spatial·(1 − channel)·high + (1 − spatial)·channel·low."""

    def forward(self, low: Tensor, high: Tensor, spatial: Tensor, channel: Tensor) -> Tensor:
        """
        Args:
            low, high: (N, C, H, W).
            spatial: (N, 1, H, W), the spatial attention.
            channel: (N, C, 1, 1), the channel attention.
        """
        return spatial * (1 - channel) * high + (1 - spatial) * channel * low


class AttentionPair(nn.Module):
    """The spatial attention, the channel attention and the `Gate` of a fusion node."""

    input_count = 1  # the number of concatenated feature maps that each attention takes

    def __init__(
        self,
        channels: int,
        negative_slope: float = 0.0,
        channel_norm: str | Norm = "none",
        attention_width: int = 0,
        norm: Norm = BatchNorm,
    ) -> None:
        """
        Args:
            channels: C, of each input and of the output.
            negative_slope: slope of the leaky ReLU; 0 selects ReLU.
            channel_norm: the normalization in the channel attention; see `ChannelAttention`.
            attention_width: hidden channels of the spatial attention; 0 uses its input's.
            norm: builds a normalization layer from a channel count.
        """
        super().__init__()
        in_channels = self.input_count * channels
        self.spatial = SpatialAttention(in_channels, negative_slope, attention_width, norm)
        self.channel = ChannelAttention(
            in_channels, negative_slope, norm=channel_norm, out_channels=channels
        )
        self.gate = Gate()


class BinaryFusion(AttentionPair):
    """Fuses a shallow and a deep feature map into one of the same shape (Eq. 3)."""

    def forward(self, shallow: Tensor, deep: Tensor) -> Tensor:
        """
        Args:
            shallow, deep: (N, C, H, W).
        """
        return self.gate(deep, shallow, self.spatial(shallow), self.channel(deep))


class MultipleFeatureFusion(AttentionPair):
    """Fuses any number of (N, C, H, W) feature maps, least aggregated first, into one.

    Each input attenuates the earlier ones by (1 − spatial)(1 − channel), as in the authors' code
    and checkpoints. `HierarchicalFusion` implements the paper's equation instead.
    """

    def forward(self, maps: Iterable[Tensor]) -> Tensor:
        first, *later = maps
        fused = first * self.spatial(first) * self.channel(first)
        for x in later:
            fused = self.gate(fused, x, self.spatial(x), 1 - self.channel(x))
        return fused


class HierarchicalFusion(nn.Module):
    """`MultipleFeatureFusion` as in Eq. 5, with the same constructor arguments.

    Each input attenuates the earlier ones by 1 − spatial·channel.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        # A submodule changes the state dict keys, so `MultipleFeatureFusion` weights fail to load.
        self.attention = AttentionPair(*args, **kwargs)

    def forward(self, maps: Iterable[Tensor]) -> Tensor:
        fused = None
        for x in maps:
            weight = self.attention.spatial(x) * self.attention.channel(x)
            fused = weight * x if fused is None else fused + weight * (x - fused)
        assert fused is not None
        return fused
