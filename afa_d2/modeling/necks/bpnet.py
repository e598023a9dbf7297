"""BPNet: a bidirectional pyramid, and unary and pairwise attention on its output."""

from collections.abc import Mapping
from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from ...layers import (
    Probe,
    PyramidPooling,
    ResidualBlock,
    UnaryPairwiseAttention,
    resize,
)
from ...layers.conv import ConvOfPair, initialize_kaiming
from ...utils.errors import UserError
from .base import NECK_REGISTRY, Neck
from .nodes import Nodes

_CONTEXT_STRIDE = 4
_CONTEXT_EXPANSION = 8


def _build_residual_level(in_channels: int, width: int, nodes: Nodes, stride: int) -> nn.Module:
    first = ResidualBlock(in_channels, width, nodes.negative_slope, stride, nodes.norm)
    return nn.Sequential(first, ResidualBlock(width, width, nodes.negative_slope, norm=nodes.norm))


class _BottomUp(nn.Module):
    """Fuses the downsampled finest level into the deepest level."""

    def __init__(self, finest_width: int, width: int, nodes: Nodes) -> None:
        super().__init__()
        self.adapt = nodes.conv(finest_width, width, 3)
        self.fuse = nodes.binary(width)

    def forward(self, finest: Tensor, deepest: Tensor) -> Tensor:
        return self.fuse(self.adapt(resize(finest, deepest.shape[2:])), deepest)


class _TopDown(nn.Module):
    """Fuses an upsampled level into the next finer one."""

    def __init__(self, width: int, nodes: Nodes) -> None:
        super().__init__()
        self.adapt = nodes.conv(2 * width, width, 3)
        self.fuse = nodes.binary(width)
        self.refine = nodes.conv(width, width, 3)

    def forward(self, shallow: Tensor, deep: Tensor) -> Tensor:
        return self.refine(self.fuse(shallow, self.adapt(resize(deep, shallow.shape[2:]))))


class _Stage(nn.Module):
    """Adds a level to a pyramid of ``depth`` levels, and updates the others from it."""

    def __init__(self, width: int, depth: int, is_last: bool, nodes: Nodes) -> None:
        super().__init__()
        deepest_width = width * 2 ** (depth - 1)
        new_width = 2 * deepest_width
        self.bottom_up = _BottomUp(width, deepest_width, nodes) if depth > 1 else None
        self.level = _build_residual_level(deepest_width, new_width, nodes, stride=2)
        self.pooling: nn.Module = nn.Identity()
        if is_last:
            self.pooling = PyramidPooling(new_width, nodes.negative_slope, nodes.norm)
        self.top_down = nn.ModuleList(
            _TopDown(width * 2**level, nodes) for level in reversed(range(depth))
        )
        self.finest = Probe()

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        """Return the updated pyramid. Input and output are ordered finest first."""
        x = self.bottom_up(levels[0], levels[-1]) if self.bottom_up else levels[0]
        updated = [self.pooling(self.level(x))]
        for step, shallow in zip(self.top_down, reversed(levels), strict=True):
            updated.insert(0, step(shallow, updated[0]))
        return [self.finest(updated[0]), *updated[1:]]


class _Context(nn.Module):
    """Computes attention at a quarter of the input's resolution, and merges it with the input."""

    def __init__(self, width: int, nodes: Nodes, dropout: float) -> None:
        super().__init__()
        hidden_channels = _CONTEXT_EXPANSION * width
        self.shrink = nn.Sequential(
            nodes.conv(width, hidden_channels, _CONTEXT_STRIDE, stride=_CONTEXT_STRIDE),
            nodes.conv(hidden_channels, hidden_channels, 3),
        )
        self.attention = UnaryPairwiseAttention(hidden_channels, nodes.negative_slope, nodes.norm)
        self.merge = ConvOfPair(
            hidden_channels + width, width, 3, nodes.negative_slope, norm=nodes.norm
        )
        self.mix = nn.Conv2d(width, width, 1)
        self.dropout = nn.Dropout2d(dropout)

    def forward(self, x: Tensor) -> Tensor:
        context = resize(self.attention(self.shrink(x)), x.shape[2:])
        return self.dropout(self.mix(self.merge(context, x)))


@NECK_REGISTRY.register()
class BPNetNeck(Neck):
    """Builds a pyramid from the backbone's last output. Each stage's finest level is supervised."""

    @configurable
    def __init__(
        self,
        input_shape: Mapping[str, ShapeSpec],
        *,
        nodes: Nodes,
        stages: int = 3,
        dropout: float = 0.1,
    ) -> None:
        """
        Args:
            input_shape: the shapes of the backbone's feature maps, by name.
            nodes: builds the fusion nodes and convolution blocks.
            stages: the number of stages, each of which adds a pyramid level.
            dropout: the probability of dropping an output channel.
        """
        super().__init__(nodes)
        self.in_feature = list(input_shape)[-1]
        self.output_shape = input_shape[self.in_feature]
        width = self.output_shape.channels
        if not 1 <= stages <= 6:
            raise UserError(f"MODEL.NECK.STAGES must be in [1, 6] for BPNetNeck, got {stages}.")
        if width % 2:
            raise UserError(
                f"BPNetNeck needs an even number of input channels, got {width}. "
                "Change MODEL.BACKBONE.WIDTH."
            )
        self.stage_shapes = [self.output_shape] * stages
        self.size_divisibility = self.output_shape.stride * _CONTEXT_STRIDE
        self.first_level = _build_residual_level(width, width, nodes, stride=1)
        self.stages = nn.ModuleList(
            _Stage(width, depth, is_last=depth == stages, nodes=nodes)
            for depth in range(1, stages + 1)
        )
        self.context = _Context(width, nodes, dropout)
        initialize_kaiming(self)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: Mapping[str, ShapeSpec]) -> dict[str, Any]:
        return super().from_config(cfg, input_shape) | {
            "stages": cfg.MODEL.NECK.STAGES,
            "dropout": cfg.MODEL.NECK.DROPOUT,
        }

    def forward(self, features: Mapping[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
        levels = [self.first_level(features[self.in_feature])]
        stage_outputs = []
        for stage in self.stages:
            levels = stage(levels)
            stage_outputs.append(levels[0])
        return self.context(levels[0]), stage_outputs
