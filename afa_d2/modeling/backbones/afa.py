"""A trunk with the AFA neck as a backbone, for Detectron2's heads and detectors."""

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import Tensor, nn

from ..necks import AFANeck
from .build import build_dla_backbone
from .timm_backbone import TimmBackbone


class AFABackbone(Backbone):
    """A trunk and an `AFANeck`. Its outputs have FPN's names: ``p<n>`` is at stride 2ⁿ."""

    def __init__(self, bottom_up: TimmBackbone, neck: AFANeck, pyramid_width: int = 0) -> None:
        """
        Args:
            bottom_up: the trunk.
            neck: aggregates the trunk's feature features.
            pyramid_width: if 0, the only output is the neck's. Otherwise, the channels of an output
                pyramid: the neck's stages, the trunk's deepest level, and that level subsampled.
        """
        super().__init__()
        self.bottom_up = bottom_up
        self.neck = neck
        shapes = [neck.output_shape]
        self.outputs = nn.ModuleList()
        if pyramid_width:
            deepest_shape = bottom_up.output_shape()[neck.in_features[-1]]
            shapes = [*reversed(neck.stage_shapes), deepest_shape]
            self.outputs.extend(nn.Conv2d(shape.channels, pyramid_width, 1) for shape in shapes)
            shapes.append(ShapeSpec(stride=2 * shapes[-1].stride))
        self._out_features = [f"p{shape.stride.bit_length() - 1}" for shape in shapes]
        shapes_by_name = dict(zip(self._out_features, shapes, strict=True))
        self._out_feature_strides = {name: shape.stride for name, shape in shapes_by_name.items()}
        self._out_feature_channels = {
            name: pyramid_width or shape.channels for name, shape in shapes_by_name.items()
        }

    @property
    def size_divisibility(self) -> int:
        return self.bottom_up.size_divisibility

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """(N, C, H, W), normalized, H and W multiples of `size_divisibility` → features by name."""
        levels = self.bottom_up(images)
        fused, stages = self.neck(levels)
        features = [fused]
        if self.outputs:
            features += [*stages[-2::-1], levels[self.neck.in_features[-1]]]
            features = [conv(x) for conv, x in zip(self.outputs, features, strict=True)]
            features.append(features[-1][:, :, ::2, ::2])
        return dict(zip(self._out_features, features, strict=True))


@BACKBONE_REGISTRY.register()
def build_afa_backbone(cfg: CfgNode, input_shape: ShapeSpec, pyramid_width: int = 0) -> AFABackbone:
    """Build an `AFABackbone` with one output, at ``MODEL.SEM_SEG_HEAD.COMMON_STRIDE``.

    Args:
        cfg: the config.
        input_shape: unused; ``INPUT.RANGES`` determines the input's channels.
        pyramid_width: see `AFABackbone`.
    """
    bottom_up = build_dla_backbone(cfg, input_shape)
    return AFABackbone(bottom_up, AFANeck(cfg, bottom_up.output_shape()), pyramid_width)


@BACKBONE_REGISTRY.register()
def build_afa_pyramid_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> AFABackbone:
    """Build an `AFABackbone` with a pyramid of ``MODEL.FPN.OUT_CHANNELS``: by default p2 to p6.

    Args:
        cfg: the config.
        input_shape: unused; ``INPUT.RANGES`` determines the input's channels.
    """
    return build_afa_backbone(cfg, input_shape, cfg.MODEL.FPN.OUT_CHANNELS)
