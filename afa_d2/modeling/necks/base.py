"""The interface of a neck, and the base class of the necks on a feature pyramid."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.utils.registry import Registry
from torch import Tensor, nn

from ...layers import resize
from ...utils.errors import UserError
from ..options import select_option
from .nodes import Nodes

NECK_REGISTRY = Registry("NECK")
NECK_REGISTRY.__doc__ = "`Neck` classes, built as ``neck(cfg, backbone.output_shape())``."

_FUSED_STAGE_COUNT = 3


class Neck(nn.Module):
    """Base class of the necks.

    ``forward(features)`` takes the backbone's (N, C, H, W) feature maps by name. It returns the
    input of the head, and a list with the input of each auxiliary head.

    Attributes:
        output_shape: the shape of the head's input.
        stage_shapes: the shapes of the auxiliary heads' inputs.
        size_divisibility: the image's height and width must be multiples of this, in addition to
            the backbone's requirement.
    """

    output_shape: ShapeSpec
    stage_shapes: list[ShapeSpec]
    size_divisibility = 1

    def __init__(self, nodes: Nodes) -> None:
        super().__init__()
        self.nodes = nodes

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: Mapping[str, ShapeSpec]) -> dict[str, Any]:
        return {"input_shape": input_shape, "nodes": Nodes.from_config(cfg)}

    def add_multiple_fusion(self, widths: Sequence[int], kernel_size: int) -> None:
        """Create the submodules of `fuse_multiple`.

        Args:
            widths: channels of each input, least aggregated first.
            kernel_size: of the convolutions that project the inputs to the last one's width.
        """
        self.fuse = self.nodes.multiple(widths[-1])
        coarser_widths = widths[:-1] if self.fuse else []
        self.projections = nn.ModuleList(
            self.nodes.conv(width, widths[-1], kernel_size) for width in coarser_widths
        )

    def fuse_multiple(self, maps: Sequence[Tensor]) -> Tensor:
        """Fuse (N, C, H, W) feature maps at the last one's channels and size.

        With ``MODEL.NECK.MULTIPLE_FUSION none``, return the last one unchanged.
        """
        *coarser, finest = maps
        if self.fuse is None:
            return finest
        pairs = zip(self.projections, coarser, strict=True)
        projected = [resize(project(x), finest.shape[2:]) for project, x in pairs]
        return self.fuse([*projected, finest])


class PyramidNeck(Neck):
    """A neck with a lateral projection per pyramid level, and a stage for all but the deepest."""

    def __init__(
        self, input_shape: Mapping[str, ShapeSpec], nodes: Nodes, stride: int, widths: Sequence[int]
    ) -> None:
        """
        Args:
            input_shape: the shapes of the backbone's feature maps, by name.
            nodes: builds the fusion nodes and convolution blocks.
            stride: feature maps with a smaller stride are not used.
            widths: channels of each level but the deepest, finest first; empty keeps the
                backbone's.
        """
        super().__init__(nodes)
        levels = select_pyramid_levels(input_shape, stride)
        strides = [shape.stride for shape in levels.values()]
        backbone_widths = [shape.channels for shape in levels.values()]
        self.widths = [*(widths or backbone_widths[:-1]), backbone_widths[-1]]
        if len(self.widths) != len(backbone_widths):
            raise UserError(
                f"MODEL.NECK.WIDTHS needs one width for each of strides {strides[:-1]}, or none, "
                f"got {list(widths)}."
            )
        self.in_features = list(levels)
        self.laterals = nn.ModuleList(
            nn.Identity() if channels == width else nodes.conv(channels, width, 1)
            for channels, width in zip(backbone_widths, self.widths, strict=True)
        )
        self.stage_shapes = [
            ShapeSpec(channels=self.widths[level], stride=strides[level])
            for level in reversed(range(len(levels) - 1))
        ]
        self.output_shape = self.stage_shapes[-1]

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: Mapping[str, ShapeSpec]) -> dict[str, Any]:
        return super().from_config(cfg, input_shape) | {
            "stride": cfg.MODEL.SEM_SEG_HEAD.COMMON_STRIDE,
            "widths": cfg.MODEL.NECK.WIDTHS,
        }

    def levels(self, features: Mapping[str, Tensor]) -> list[Tensor]:
        """Return the pyramid's levels, projected to `widths`, finest first."""
        pairs = zip(self.in_features, self.laterals, strict=True)
        return [lateral(features[name]) for name, lateral in pairs]

    def add_last_fusion(self) -> None:
        """Create the submodules of `fuse_last`."""
        widths = [shape.channels for shape in self.stage_shapes[-_FUSED_STAGE_COUNT:]]
        self.add_multiple_fusion(widths, kernel_size=1)

    def fuse_last(self, stage_outputs: Sequence[Tensor]) -> Tensor:
        """Fuse the three finest of the stages' outputs, which are given coarsest first."""
        return self.fuse_multiple(stage_outputs[-_FUSED_STAGE_COUNT:])


def build_neck(cfg: CfgNode, input_shape: Mapping[str, ShapeSpec]) -> Neck:
    """Build the neck that ``MODEL.NECK.NAME`` names.

    Args:
        cfg: the config.
        input_shape: the shapes of the backbone's feature maps, by name.
    """
    neck_class = select_option("MODEL.NECK.NAME", cfg.MODEL.NECK.NAME, dict(NECK_REGISTRY))
    return neck_class(cfg, input_shape)


def select_pyramid_levels(
    input_shape: Mapping[str, ShapeSpec], stride: int
) -> dict[str, ShapeSpec]:
    """Return the shapes of the pyramid's levels, finest first. Their strides must double.

    Args:
        input_shape: the shapes of the backbone's feature maps, by name.
        stride: feature maps with a smaller stride are not used.
    """
    by_stride = sorted(input_shape.items(), key=lambda item: item[1].stride)
    levels = {name: shape for name, shape in by_stride if shape.stride >= stride}
    strides = [shape.stride for shape in levels.values()]
    if len(strides) < 2 or any(coarse != 2 * fine for fine, coarse in pairwise(strides)):
        raise UserError(
            f"The neck needs two or more levels whose strides double, but from stride {stride} "
            f"on the backbone has {strides}. Lower MODEL.SEM_SEG_HEAD.COMMON_STRIDE, or choose "
            "a hierarchical MODEL.BACKBONE.TRUNK."
        )
    return levels
