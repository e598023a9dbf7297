"""The decoder of HRNetV2."""

from collections.abc import Mapping
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import Tensor

from ...layers import resize
from .base import NECK_REGISTRY, Neck, select_pyramid_levels
from .nodes import Nodes


@NECK_REGISTRY.register()
class HRNetNeck(Neck):
    """Resizes all levels to the finest one, and fuses them.

    With ``MODEL.NECK.MULTIPLE_FUSION none``, it concatenates them instead.
    """

    @configurable
    def __init__(
        self,
        input_shape: Mapping[str, ShapeSpec],
        *,
        nodes: Nodes,
        stride: int = 4,
    ) -> None:
        """
        Args:
            input_shape: the shapes of the backbone's feature maps, by name.
            nodes: builds the fusion nodes and convolution blocks.
            stride: feature maps with a smaller stride are not used.
        """
        super().__init__(nodes)
        levels = select_pyramid_levels(input_shape, stride)
        self.in_features = list(levels)
        widths = [shape.channels for shape in levels.values()]
        self.add_multiple_fusion(widths[::-1], kernel_size=1)
        self.stage_shapes = []
        self.output_shape = ShapeSpec(
            channels=widths[0] if self.fuse else sum(widths),
            stride=levels[self.in_features[0]].stride,
        )

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: Mapping[str, ShapeSpec]) -> dict[str, Any]:
        stride = cfg.MODEL.SEM_SEG_HEAD.COMMON_STRIDE
        return super().from_config(cfg, input_shape) | {"stride": stride}

    def forward(self, features: Mapping[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
        maps = [features[name] for name in self.in_features]
        if self.fuse:
            return self.fuse_multiple(maps[::-1]), []
        return torch.cat([resize(x, maps[0].shape[2:]) for x in maps], 1), []
