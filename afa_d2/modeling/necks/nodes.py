"""The registry of fusion nodes, and the factory through which every neck builds them."""

from dataclasses import dataclass
from typing import NamedTuple

from detectron2.config import CfgNode
from detectron2.utils.registry import Registry
from torch import nn

from ...config.defaults import META_ARCHITECTURE
from ...layers import (
    BatchNorm,
    BinaryFusion,
    ConvNormAct,
    HierarchicalFusion,
    MultipleFeatureFusion,
    Norm,
    fusion_variants,
)
from ...layers.attention import CHANNEL_NORMS
from ..norms import get_head_norm, get_norm
from ..options import get_negative_slope, select_option

NODE_REGISTRY = Registry("NODE")
NODE_REGISTRY.__doc__ = """Binary fusion nodes, built as ``node(channels, nodes: Nodes)``.

A node maps a shallow and a deep feature map, both (N, C, H, W), to one of that shape.
"""

_MULTIPLE_FUSIONS: dict[str, type[nn.Module] | None] = {
    "authors": MultipleFeatureFusion,
    "paper": HierarchicalFusion,
    "none": None,
}


class AttentionOptions(NamedTuple):
    """The arguments of `AttentionPair` after ``channels``."""

    negative_slope: float
    channel_norm: str | Norm
    attention_width: int
    norm: Norm


@dataclass(frozen=True)
class Nodes:
    """Builds a neck's fusion nodes and convolution blocks.

    Attributes:
        node: the binary fusion node's name in `NODE_REGISTRY`.
        multiple_fusion: "authors", "paper" or "none".
        negative_slope: slope of the leaky ReLU; 0 selects ReLU.
        channel_norm: the normalization in the channel attention, "none" or "batch".
        attention_width: hidden channels of the spatial attention; 0 uses its input's.
        norm: builds a normalization layer from a channel count.
    """

    node: str = "AFA"
    multiple_fusion: str = "authors"
    negative_slope: float = 0.0
    channel_norm: str = "none"
    attention_width: int = 0
    norm: Norm = BatchNorm

    @classmethod
    def from_config(cls, cfg: CfgNode) -> "Nodes":
        neck = cfg.MODEL.NECK
        select_option("MODEL.NECK.CHANNEL_NORM", neck.CHANNEL_NORM, dict.fromkeys(CHANNEL_NORMS))
        if not neck.NORM and cfg.MODEL.META_ARCHITECTURE == META_ARCHITECTURE:
            norm = get_head_norm(cfg)
        else:
            norm = get_norm("MODEL.NECK.NORM", neck.NORM or "SyncBN")
        return cls(
            node=neck.NODE,
            multiple_fusion=neck.MULTIPLE_FUSION,
            negative_slope=get_negative_slope(cfg),
            channel_norm=neck.CHANNEL_NORM,
            attention_width=neck.ATTENTION_WIDTH,
            norm=norm,
        )

    @property
    def attention(self) -> AttentionOptions:
        """The arguments after ``channels`` of the nodes that have both attentions."""
        return AttentionOptions(
            negative_slope=self.negative_slope,
            channel_norm=self.norm if self.channel_norm == "batch" else self.channel_norm,
            attention_width=self.attention_width,
            norm=self.norm,
        )

    def conv(
        self, in_channels: int, out_channels: int, kernel_size: int, stride: int = 1
    ) -> ConvNormAct:
        """Build a convolution block with the neck's normalization and activation.

        Args:
            in_channels, out_channels, kernel_size, stride: of the convolution.
        """
        return ConvNormAct(
            in_channels,
            out_channels,
            kernel_size,
            self.negative_slope,
            stride=stride,
            norm=self.norm,
        )

    def binary(self, channels: int) -> nn.Module:
        """Build a node that fuses two feature maps of ``channels`` channels."""
        build_node = select_option("MODEL.NECK.NODE", self.node, dict(NODE_REGISTRY))
        return build_node(channels, self)

    def multiple(self, channels: int) -> nn.Module | None:
        """Build a node that fuses any number of feature maps; None for "none"."""
        node_class = select_option(
            "MODEL.NECK.MULTIPLE_FUSION", self.multiple_fusion, _MULTIPLE_FUSIONS
        )
        if node_class is None:
            return None
        return node_class(channels, **self.attention._asdict())


@NODE_REGISTRY.register()
def AFA(channels: int, nodes: Nodes) -> nn.Module:
    return BinaryFusion(channels, **nodes.attention._asdict())


@NODE_REGISTRY.register()
def Linear(channels: int, nodes: Nodes) -> nn.Module:
    return fusion_variants.LinearFusion(channels, nodes.negative_slope, norm=nodes.norm)


@NODE_REGISTRY.register()
def Gated(channels: int, nodes: Nodes) -> nn.Module:
    return fusion_variants.GatedFusion(channels, **nodes.attention._asdict())


@NODE_REGISTRY.register()
def Guided(channels: int, nodes: Nodes) -> nn.Module:
    return fusion_variants.GuidedFusion(channels, nodes.negative_slope, nodes.norm)


@NODE_REGISTRY.register()
def GuidedSum(channels: int, nodes: Nodes) -> nn.Module:
    return fusion_variants.GuidedSum(channels, nodes.negative_slope, nodes.norm)


@NODE_REGISTRY.register()
def Swap(channels: int, nodes: Nodes) -> nn.Module:
    return fusion_variants.SwappedFusion(channels, **nodes.attention._asdict())


@NODE_REGISTRY.register()
def CA(channels: int, nodes: Nodes) -> nn.Module:
    return fusion_variants.ChannelFusion(
        channels, nodes.negative_slope, nodes.attention.channel_norm
    )


@NODE_REGISTRY.register()
def CBAM(channels: int, nodes: Nodes) -> nn.Module:
    return fusion_variants.CBAMFusion(channels, nodes.negative_slope, norm=nodes.norm)


@NODE_REGISTRY.register()
def Both(channels: int, nodes: Nodes) -> nn.Module:
    return fusion_variants.JointFusion(channels, **nodes.attention._asdict())


@NODE_REGISTRY.register()
def AMA(channels: int, nodes: Nodes) -> nn.Module:
    return fusion_variants.AddMultiplyAdd(channels, nodes.negative_slope, nodes.norm)
