"""The decoder of FCN, as MMSegmentation builds it."""

from collections.abc import Mapping
from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from ...layers.fusion_variants import LinearFusion
from ...utils.errors import UserError
from .base import NECK_REGISTRY, Neck
from .nodes import Nodes


@NECK_REGISTRY.register()
class FCNNeck(Neck):
    """Fuses the deepest feature map with the output of two 3×3 convolutions on it.

    The preceding level is the only stage. The linear node takes the deepest map unchanged; for any
    other node, it is first projected to ``width`` channels.
    """

    @configurable
    def __init__(
        self,
        input_shape: Mapping[str, ShapeSpec],
        *,
        nodes: Nodes,
        width: int = 512,
    ) -> None:
        """
        Args:
            input_shape: the shapes of the backbone's feature maps, by name.
            nodes: builds the fusion nodes and convolution blocks.
            width: channels of the output.
        """
        super().__init__(nodes)
        *earlier, self.in_feature = input_shape
        deepest = input_shape[self.in_feature]
        channels = deepest.channels
        self.stage_features = earlier[-1:]
        self.stage_shapes = [input_shape[name] for name in self.stage_features]
        self.output_shape = ShapeSpec(channels=width, stride=deepest.stride)
        self.deepen = nn.Sequential(nodes.conv(channels, width, 3), nodes.conv(width, width, 3))
        self.project: nn.Module
        self.node: nn.Module
        if nodes.node == "Linear":
            self.project = nn.Identity()
            self.node = LinearFusion(
                width, nodes.negative_slope, shallow_width=channels, norm=nodes.norm
            )
        else:
            self.project = nodes.conv(channels, width, 3)
            self.node = nodes.binary(width)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: Mapping[str, ShapeSpec]) -> dict[str, Any]:
        widths = cfg.MODEL.NECK.WIDTHS
        if len(widths) != 1:
            raise UserError(
                f"MODEL.NECK.WIDTHS must have one width for FCNNeck, such as [512], got {widths}."
            )
        return super().from_config(cfg, input_shape) | {"width": widths[0]}

    def forward(self, features: Mapping[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
        x = features[self.in_feature]
        fused = self.node(self.project(x), self.deepen(x))
        return fused, [features[name] for name in self.stage_features]
