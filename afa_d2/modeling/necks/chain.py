"""One pass of aggregation from deep to shallow: the neck of the real-time models."""

from collections.abc import Mapping, Sequence

from detectron2.config import configurable
from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from ...layers import resize
from .base import NECK_REGISTRY, PyramidNeck
from .nodes import Nodes


@NECK_REGISTRY.register()
class ChainNeck(PyramidNeck):
    """One node for each level, where `AFANeck` has one for each pair of levels.

    It upsamples bilinearly: in OpenVINO, learned upsampling takes longer than all the nodes.
    """

    @configurable
    def __init__(
        self,
        input_shape: Mapping[str, ShapeSpec],
        *,
        nodes: Nodes,
        stride: int = 4,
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
        levels = range(len(self.widths) - 2, -1, -1)
        self.reductions = nn.ModuleList(
            nodes.conv(self.widths[level + 1], self.widths[level], 1) for level in levels
        )
        self.fusions = nn.ModuleList(nodes.binary(self.widths[level]) for level in levels)
        self.add_last_fusion()

    def forward(self, features: Mapping[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Return the fused feature map, and each stage's output from coarsest to finest."""
        levels = self.levels(features)
        deep = levels.pop()
        stage_outputs = []
        for reduce, fuse in zip(self.reductions, self.fusions, strict=True):
            shallow = levels.pop()
            deep = fuse(shallow, resize(reduce(deep), shallow.shape[2:]))
            stage_outputs.append(deep)
        return self.fuse_last(stage_outputs), stage_outputs
