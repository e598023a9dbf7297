"""The projection head for feature distillation. It runs only in training."""

from collections.abc import Mapping

from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from ...layers import resize

# DINOv2-small's width. Every teacher's features are projected to it, so one head fits them all.
FEATURE_WIDTH = 384


class FeatureHead(nn.Module):
    """Projects the backbone's two deepest feature maps to (N, `FEATURE_WIDTH`, h, w), summed."""

    def __init__(self, input_shape: Mapping[str, ShapeSpec]) -> None:
        super().__init__()
        deepest = sorted(input_shape, key=lambda name: input_shape[name].stride)[-2:]
        self.projections = nn.ModuleDict(
            {name: nn.Conv2d(input_shape[name].channels, FEATURE_WIDTH, 1) for name in deepest}
        )

    def forward(self, features: Mapping[str, Tensor]) -> Tensor:
        total, *coarser = (project(features[name]) for name, project in self.projections.items())
        for x in coarser:
            total = total + resize(x, total.shape[2:])
        return total
