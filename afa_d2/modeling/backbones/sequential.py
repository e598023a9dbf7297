"""The base class of the backbones that timm lacks. They have no pretrained weights."""

from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import Backbone
from torch import Tensor, nn

from ...layers.conv import initialize_kaiming
from ..norms import get_norm
from ..options import get_negative_slope
from .freezing import freeze_to_level


class SequentialBackbone(Backbone):
    """A sequence of stages, each of which outputs one pyramid level."""

    def __init__(
        self,
        stages: list[nn.Module],
        widths: list[int],
        first_level: int,
        freeze_at: int,
        bands: int,
    ) -> None:
        """
        Args:
            stages: each after the first halves the resolution.
            widths: the output channels of each stage.
            first_level: log₂ of the first stage's stride.
            freeze_at: the last level to freeze; 0 freezes nothing.
            bands: the input's channels.
        """
        super().__init__()
        self.stages = nn.ModuleList(stages)
        levels = range(first_level, first_level + len(stages))
        self._out_feature_strides = {f"level{level}": 2**level for level in levels}
        self._out_features = list(self._out_feature_strides)
        self._out_feature_channels = dict(zip(self._out_features, widths, strict=True))
        initialize_kaiming(self)
        freeze_to_level(self, freeze_at, in_channels=bands)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        return {
            "width": cfg.MODEL.BACKBONE.WIDTH,
            "negative_slope": get_negative_slope(cfg),
            "norm": get_norm("MODEL.BACKBONE.NORM", cfg.MODEL.BACKBONE.NORM),
            "freeze_at": cfg.MODEL.BACKBONE.FREEZE_AT,
            "bands": len(cfg.INPUT.RANGES) or 3,
        }

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        """(N, C, H, W), normalized → feature maps by name."""
        features = {}
        for name, stage in zip(self._out_features, self.stages, strict=True):
            x = stage(x)
            features[name] = x
        return features
