"""Alternatives to `BinaryFusion`: the nodes of the AFA paper's Table 7, of BPNet, and others.

Each fuses a shallow and a deep feature map, both (N, C, H, W), into one of that shape.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .attention import ChannelAttention, SpatialAttention
from .conv import ConvNormAct, ConvOfPair
from .feature_tap import Probe
from .fusion import AttentionPair
from .norm import BatchNorm, Norm

# If the running statistics do not match the input, as after a short run, a chain of nodes squares
# its activations until they overflow. Products of normalized features stay far below this limit.
_MAX_PRODUCT = 1e4


class LinearFusion(nn.Module):
    """DLA's node: a 3×3 convolution of the concatenated inputs."""

    def __init__(
        self,
        channels: int,
        negative_slope: float = 0.0,
        shallow_width: int = 0,
        norm: Norm = BatchNorm,
    ) -> None:
        """
        Args:
            channels: C, of the deep input and of the output.
            negative_slope: slope of the leaky ReLU; 0 selects ReLU.
            shallow_width: channels of the shallow input; 0 uses ``channels``.
            norm: builds a normalization layer from a channel count.
        """
        super().__init__()
        in_channels = (shallow_width or channels) + channels
        self.merge = ConvOfPair(in_channels, channels, 3, negative_slope, norm=norm)

    def forward(self, shallow: Tensor, deep: Tensor) -> Tensor:
        """
        Args:
            shallow, deep: (N, C, H, W).
        """
        return self.merge(shallow, deep)


class GatedFusion(LinearFusion):
    """`LinearFusion` of the two weighted terms of Eq. 3, with the weights initialized to 1."""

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
        super().__init__(channels, negative_slope, norm=norm)
        self.spatial = SpatialAttention(channels, negative_slope, attention_width, norm)
        self.channel = ChannelAttention(channels, negative_slope, channel_norm)
        for output_conv in (self.spatial.layers[-1], self.channel.expand):
            nn.init.zeros_(output_conv.get_parameter("weight"))

    def forward(self, shallow: Tensor, deep: Tensor) -> Tensor:
        """
        Args:
            shallow, deep: (N, C, H, W).
        """
        spatial = 2 * self.spatial(shallow)
        channel = 2 * self.channel(deep)
        return self.merge(shallow * spatial * (2 - channel), deep * (2 - spatial) * channel)


class GuidedFusion(LinearFusion):
    """A residual `LinearFusion` in which the deep features gate the shallow ones.

    One 1×1 convolution replaces both attentions. It predicts a weight for each channel and pixel,
    which is initially 1.
    """

    def __init__(self, channels: int, negative_slope: float = 0.0, norm: Norm = BatchNorm) -> None:
        """
        Args:
            channels: C, of each input and of the output.
            negative_slope: slope of the leaky ReLU; 0 selects ReLU.
            norm: builds a normalization layer from a channel count.
        """
        super().__init__(channels, negative_slope, norm=norm)
        self.attention = _build_zero_initialized_conv(channels)

    def forward(self, shallow: Tensor, deep: Tensor) -> Tensor:
        """
        Args:
            shallow, deep: (N, C, H, W).
        """
        return deep + self.merge(2 * self.attention(deep).sigmoid() * shallow, deep)


class GuidedSum(nn.Module):
    """`GuidedFusion` that adds its inputs instead of concatenating them, for half the FLOPs."""

    def __init__(self, channels: int, negative_slope: float = 0.0, norm: Norm = BatchNorm) -> None:
        """
        Args:
            channels: C, of each input and of the output.
            negative_slope: slope of the leaky ReLU; 0 selects ReLU.
            norm: builds a normalization layer from a channel count.
        """
        super().__init__()
        self.merge = ConvNormAct(channels, channels, 3, negative_slope, norm=norm)
        self.attention = _build_zero_initialized_conv(channels)

    def forward(self, shallow: Tensor, deep: Tensor) -> Tensor:
        """
        Args:
            shallow, deep: (N, C, H, W).
        """
        return deep + self.merge(2 * self.attention(deep).sigmoid() * shallow + deep)


def _build_zero_initialized_conv(channels: int) -> nn.Module:
    conv = nn.Conv2d(channels, channels, 1, bias=False)
    nn.init.zeros_(conv.weight)
    return conv


class CBAMFusion(LinearFusion):
    """`LinearFusion`, refined by the convolutional block attention module (Woo et al., 2018)."""

    def __init__(self, channels: int, negative_slope: float = 0.0, norm: Norm = BatchNorm) -> None:
        """
        Args:
            channels: C, of each input and of the output.
            negative_slope: slope of the leaky ReLU; 0 selects ReLU.
            norm: builds a normalization layer from a channel count.
        """
        super().__init__(channels, negative_slope, norm=norm)
        self.channel = ChannelAttention(channels, negative_slope)
        self.spatial = nn.Sequential(nn.Conv2d(2, 1, 7, padding=3), nn.Sigmoid(), Probe())

    def forward(self, shallow: Tensor, deep: Tensor) -> Tensor:
        """
        Args:
            shallow, deep: (N, C, H, W).
        """
        x = super().forward(shallow, deep)
        x = x * self.channel(x)
        pooled = torch.cat([x.mean(1, keepdim=True), x.amax(1, keepdim=True)], 1)
        return x * self.spatial(pooled)


class ChannelFusion(nn.Module):
    """Eq. 3 without its spatial attention."""

    def __init__(
        self, channels: int, negative_slope: float = 0.0, channel_norm: str | Norm = "none"
    ) -> None:
        """
        Args:
            channels: C, of each input and of the output.
            negative_slope: slope of the leaky ReLU; 0 selects ReLU.
            channel_norm: the normalization in the channel attention; see `ChannelAttention`.
        """
        super().__init__()
        self.channel = ChannelAttention(channels, negative_slope, channel_norm)

    def forward(self, shallow: Tensor, deep: Tensor) -> Tensor:
        """
        Args:
            shallow, deep: (N, C, H, W).
        """
        channel = self.channel(deep)
        return channel * deep + (1 - channel) * shallow


class SwappedFusion(nn.Module):
    """Eq. 3 with the attentions' inputs swapped: spatial from deep, and channel from shallow.

    It takes the constructor arguments of `AttentionPair`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        # A submodule changes the state dict keys, so `BinaryFusion` weights fail to load.
        self.swapped = AttentionPair(*args, **kwargs)

    def forward(self, shallow: Tensor, deep: Tensor) -> Tensor:
        """
        Args:
            shallow, deep: (N, C, H, W).
        """
        pair = self.swapped
        return pair.gate(deep, shallow, pair.spatial(deep), pair.channel(shallow))


class JointFusion(AttentionPair):
    """Eq. 3 with each attention computed from the concatenated inputs."""

    input_count = 2

    def forward(self, shallow: Tensor, deep: Tensor) -> Tensor:
        """
        Args:
            shallow, deep: (N, C, H, W).
        """
        concatenated = torch.cat([shallow, deep], 1)
        return self.gate(deep, shallow, self.spatial(concatenated), self.channel(concatenated))


class AddMultiplyAdd(nn.Module):
    """BPNet's node: the sum of the inputs, plus a 3×3 convolution of their product."""

    def __init__(self, channels: int, negative_slope: float = 0.0, norm: Norm = BatchNorm) -> None:
        """
        Args:
            channels: C, of each input and of the output.
            negative_slope: slope of the leaky ReLU; 0 selects ReLU.
            norm: builds a normalization layer from a channel count.
        """
        super().__init__()
        self.product = ConvNormAct(channels, channels, 3, negative_slope, norm=norm)

    def forward(self, shallow: Tensor, deep: Tensor) -> Tensor:
        """
        Args:
            shallow, deep: (N, C, H, W).
        """
        product = shallow * deep
        if not self.training:
            product = product.clamp(-_MAX_PRODUCT, _MAX_PRODUCT)
        return (shallow + deep).add_(self.product(product))
