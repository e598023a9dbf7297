"""DLA's iterative aggregation: AFA-DLA's neck, or with linear nodes DLA-Up."""

from collections.abc import Mapping, Sequence

from detectron2.config import configurable
from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from ...layers import LearnedUpsample
from .base import NECK_REGISTRY, PyramidNeck
from .nodes import Nodes


class AggregationNode(nn.Module):
    """Projects a deep feature map, upsamples it by 2, and fuses it with a shallow one."""

    def __init__(self, width: int, deep_width: int, nodes: Nodes) -> None:
        """
        Args:
            width: channels of the shallow input and of the output.
            deep_width: channels of the deep input.
            nodes: builds the fusion nodes and convolution blocks.
        """
        super().__init__()
        self.project = nodes.conv(deep_width, width, 1)
        self.upsample = LearnedUpsample(width)
        self.fuse = nodes.binary(width)

    def forward(self, shallow: Tensor, deep: Tensor) -> Tensor:
        """
        Args:
            shallow: (N, width, H, W).
            deep: (N, deep_width, H/2, W/2).
        """
        return self.fuse(shallow, self.upsample(self.project(deep)))


@NECK_REGISTRY.register()
class AFANeck(PyramidNeck):
    """Aggregates a feature pyramid from deep to shallow, one level per stage.

    A stage fuses each deeper feature map into its level in turn, and its intermediate outputs are
    the next stage's deeper maps. The final outputs of the three finest stages are then fused.
    """

    @configurable
    def __init__(
        self,
        input_shape: Mapping[str, ShapeSpec],
        *,
        nodes: Nodes,
        stride: int = 2,
        widths: Sequence[int] = (),
    ) -> None:
        """
        Args:
            input_shape: the shapes of the backbone's feature maps, by name.
            nodes: builds the fusion nodes and convolution blocks.
            stride: feature maps with a smaller stride are not used.
            widths: channels of each level but the deepest, finest first; empty keeps the
                backbone's.
        """
        super().__init__(input_shape, nodes, stride, widths)
        widths = self.widths
        self.stages = nn.ModuleList(
            nn.ModuleList(
                AggregationNode(widths[level], widths[level + 1], nodes)
                for _ in widths[level + 1 :]
            )
            for level in reversed(range(len(widths) - 1))
        )
        self.add_last_fusion()

    def forward(self, features: Mapping[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Return the fused feature map, and each stage's output from coarsest to finest."""
        levels = self.levels(features)
        deeper = [levels.pop()]
        stage_outputs = []
        for stage in self.stages:
            assert isinstance(stage, nn.ModuleList)
            fused = [levels.pop()]
            for node in stage:
                fused.append(node(fused[-1], deeper.pop(0)))
            deeper = fused
            stage_outputs.append(fused[-1])
        del deeper, fused  # free the intermediate maps before the final fusion
        return self.fuse_last(stage_outputs), stage_outputs
