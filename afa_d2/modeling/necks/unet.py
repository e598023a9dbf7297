"""The decoder of U-Net, as MMSegmentation builds it."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from ...layers import resize
from ...layers.conv import initialize_kaiming
from .base import NECK_REGISTRY, Neck, select_pyramid_levels
from .nodes import Nodes

_FUSED_STEP_COUNT = 3


class _DecoderStep(nn.Module):
    def __init__(self, width: int, deep_width: int, nodes: Nodes) -> None:
        super().__init__()
        self.project = nodes.conv(deep_width, width, 1)
        self.fuse = nodes.binary(width)
        self.refine = nodes.conv(width, width, 3)

    def forward(self, skip: Tensor, deep: Tensor) -> Tensor:
        return self.refine(self.fuse(skip, self.project(resize(deep, skip.shape[2:]))))


@NECK_REGISTRY.register()
class UNetNeck(Neck):
    """Decodes a pyramid from deep to shallow. The second-to-last step is the only stage."""

    @configurable
    def __init__(
        self,
        input_shape: Mapping[str, ShapeSpec],
        *,
        nodes: Nodes,
        stride: int = 1,
    ) -> None:
        """
        Args:
            input_shape: the shapes of the backbone's feature maps, by name.
            nodes: builds the fusion nodes and convolution blocks.
            stride: feature maps with a smaller stride are not used.
        """
        super().__init__(nodes)
        levels = select_pyramid_levels(input_shape, stride)
        self.in_features = list(levels)[::-1]
        shapes = [levels[name] for name in self.in_features]
        self.steps = nn.ModuleList(
            _DecoderStep(skip.channels, deep.channels, nodes) for deep, skip in pairwise(shapes)
        )
        step_shapes = shapes[1:]
        self.stage_shapes = step_shapes[-2:-1]
        self.output_shape = step_shapes[-1]
        fused_widths = [shape.channels for shape in step_shapes[-_FUSED_STEP_COUNT:]]
        self.add_multiple_fusion(fused_widths, kernel_size=3)
        initialize_kaiming(self)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: Mapping[str, ShapeSpec]) -> dict[str, Any]:
        stride = cfg.MODEL.SEM_SEG_HEAD.COMMON_STRIDE
        return super().from_config(cfg, input_shape) | {"stride": stride}

    def forward(self, features: Mapping[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
        x, *skips = (features[name] for name in self.in_features)
        step_outputs = []
        for step, skip in zip(self.steps, skips, strict=True):
            x = step(skip, x)
            step_outputs.append(x)
        return self.fuse_multiple(step_outputs[-_FUSED_STEP_COUNT:]), step_outputs[-2:-1]
