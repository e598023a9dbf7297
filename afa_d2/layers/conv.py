"""Convolution blocks."""

import math

import torch
from torch import Tensor, nn

from .norm import BatchNorm, Norm


def build_activation(negative_slope: float = 0.0) -> nn.Module:
    """Return an in-place ReLU, which is leaky if ``negative_slope`` is not 0."""
    if negative_slope:
        return nn.LeakyReLU(negative_slope, inplace=True)
    return nn.ReLU(inplace=True)


class ConvNormAct(nn.Module):
    """A convolution, a normalization layer and an activation, on (N, C, H, W)."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        negative_slope: float = 0.0,
        bias: bool = False,
        stride: int = 1,
        norm: Norm = BatchNorm,
    ) -> None:
        """
        Args:
            in_channels, out_channels: of the input and the output.
            kernel_size: an odd kernel is padded by ``kernel_size // 2``; an even one is not padded.
            negative_slope: slope of the leaky ReLU; 0 selects ReLU.
            bias, stride: of the convolution.
            norm: builds a normalization layer from a channel count.
        """
        super().__init__()
        padding = kernel_size // 2 if kernel_size % 2 else 0
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=bias)
        self.norm = norm(out_channels)
        self.act = build_activation(negative_slope)

    def forward(self, x: Tensor) -> Tensor:
        return self.apply_norm_act(self.conv(x))

    def apply_norm_act(self, x: Tensor) -> Tensor:
        """Apply the normalization and the activation, which may overwrite ``x``."""
        return self.act(self.norm(x))


class ConvOfPair(ConvNormAct):
    """`ConvNormAct` of two feature maps, concatenated along the channels."""

    def forward(self, first: Tensor, second: Tensor) -> Tensor:  # type: ignore[override]
        """
        Args:
            first, second: (N, C₁, H, W) and (N, C₂, H, W), where C₁ + C₂ is ``in_channels``.
        """
        return super().forward(torch.cat([first, second], 1))


class ResidualBlock(nn.Module):
    """ResNet's basic block: (N, in, H, W) → (N, out, ⌈H/stride⌉, ⌈W/stride⌉)."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        negative_slope: float = 0.0,
        stride: int = 1,
        norm: Norm = BatchNorm,
    ) -> None:
        """
        Args:
            in_channels, out_channels: of the input and the output.
            negative_slope: slope of the leaky ReLU; 0 selects ReLU.
            stride: of the first convolution and the shortcut.
            norm: builds a normalization layer from a channel count.
        """
        super().__init__()
        self.first = ConvNormAct(
            in_channels, out_channels, 3, negative_slope, stride=stride, norm=norm
        )
        self.second = _build_conv_norm(out_channels, out_channels, 3, norm)
        self.shortcut: nn.Module = nn.Identity()
        if stride > 1 or in_channels != out_channels:
            # oneDNN's weight gradient of a strided 1×1 convolution with few channels writes out of
            # bounds in channels-last (https://github.com/uxlfoundation/oneDNN/issues/6035).
            subsample = nn.AvgPool2d(1, stride)
            projection = _build_conv_norm(in_channels, out_channels, 1, norm)
            self.shortcut = nn.Sequential(subsample, projection)
        self.act = build_activation(negative_slope)

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.second(self.first(x)).add_(self.shortcut(x)))


def _build_conv_norm(
    in_channels: int, out_channels: int, kernel_size: int, norm: Norm
) -> nn.Module:
    block = ConvNormAct(in_channels, out_channels, kernel_size, norm=norm)
    block.act = nn.Identity()
    return block


def initialize_kaiming(network: nn.Module) -> None:
    """Apply Kaiming normal initialization (fan-out) to each `ConvNormAct` in ``network``."""
    for block in network.modules():
        if isinstance(block, ConvNormAct):
            nn.init.kaiming_normal_(block.conv.weight, mode="fan_out", nonlinearity="relu")


class Classifier(nn.Conv2d):
    """A 1×1 convolution to class logits. Fine-tuning may reinitialize only layers of this type."""

    def __init__(self, in_channels: int, num_classes: int) -> None:
        """
        Args:
            in_channels: C, of the (N, C, H, W) input.
            num_classes: K, of the (N, K, H, W) output.
        """
        super().__init__(in_channels, num_classes, 1)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        # Initialize each sigmoid to the prior 1/K, so that no iterations are spent on learning it.
        assert self.bias is not None
        nn.init.constant_(self.bias, -math.log(max(self.out_channels - 1, 1)))
