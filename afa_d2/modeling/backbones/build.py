"""The registered backbones that ``MODEL.BACKBONE.TRUNK`` applies to."""

from functools import cache
from typing import Any

import timm
import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY
from torch import nn

from ...config.defaults import TIMM_BACKBONES
from ...utils.errors import UserError
from ..norms import get_norm
from .freezing import freeze_blocks, freeze_to_level
from .hybrid import HybridBackbone
from .timm_backbone import TimmBackbone

# timm modules whose models have a single resolution, and so need a `HybridBackbone`.
_PLAIN_TRANSFORMERS = ("vision_transformer", "eva", "deit")
# timm modules whose models need extra arguments to accept any input size.
_SWIN_TRANSFORMERS = ("swin_transformer", "swin_transformer_v2")


def uses_timm(cfg: CfgNode) -> bool:
    """Return whether ``MODEL.BACKBONE.NAME`` builds its trunk with timm."""
    return cfg.MODEL.BACKBONE.NAME.startswith(TIMM_BACKBONES)


def _build_timm_backbone(cfg: CfgNode, **timm_options: Any) -> TimmBackbone:
    config = cfg.MODEL.BACKBONE
    in_channels = len(cfg.INPUT.RANGES) or 3
    norm = get_norm("MODEL.BACKBONE.NORM", config.NORM)
    timm_options["in_chans"] = in_channels
    backbone: TimmBackbone
    if is_plain_transformer(config.TRUNK):
        detail = TimmBackbone(
            config.DETAIL_TRUNK,
            weights_file=config.DETAIL_TRUNK_FILE,
            norm=norm,
            out_indices=_find_indices_to_stride_8(config.DETAIL_TRUNK),
            **timm_options,
        )
        backbone = HybridBackbone(
            config.TRUNK,
            detail=detail,
            window=config.WINDOW,
            weights_file=config.TRUNK_FILE,
            norm=norm,
            **timm_options,
        )
    else:
        if timm.models.is_model_in_modules(config.TRUNK, _SWIN_TRANSFORMERS):
            timm_options |= {"strict_img_size": False, "always_partition": True}
        backbone = TimmBackbone(config.TRUNK, config.TRUNK_FILE, norm, **timm_options)
    freeze_blocks(backbone.trunk, config.FROZEN_BLOCKS)
    image_size = backbone.build_example_input().shape[-1]
    return freeze_to_level(backbone, config.FREEZE_AT, in_channels, image_size)


def is_plain_transformer(name: str) -> bool:
    """Return whether the timm model ``name`` is a non-hierarchical vision transformer."""
    return timm.models.is_model_in_modules(name, _PLAIN_TRANSFORMERS)


@cache
def _find_indices_to_stride_8(name: str) -> tuple[int, ...]:
    """Return timm's ``out_indices`` for the feature maps of model ``name`` up to stride 8."""
    with torch.device("meta"):
        feature_info: Any = TimmBackbone(name).trunk.feature_info
    strides = feature_info.reduction()
    if 8 not in strides:
        raise UserError(
            f"MODEL.BACKBONE.DETAIL_TRUNK needs a feature map at stride 8, but {name} has strides "
            f"{strides}. Choose another trunk."
        )
    return tuple(range(strides.index(8) + 1))


@BACKBONE_REGISTRY.register()
def build_dla_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> TimmBackbone:
    """Build the timm trunk that ``MODEL.BACKBONE.TRUNK`` names, which need not be a DLA.

    Args:
        cfg: the config.
        input_shape: unused; ``INPUT.RANGES`` determines the input's channels.
    """
    return _build_timm_backbone(cfg)


@BACKBONE_REGISTRY.register()
def build_dilated_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> TimmBackbone:
    """Build the trunk with dilation instead of stride beyond ``SEM_SEG_HEAD.COMMON_STRIDE``.

    Args:
        cfg: the config.
        input_shape: unused; ``INPUT.RANGES`` determines the input's channels.
    """
    stride = cfg.MODEL.SEM_SEG_HEAD.COMMON_STRIDE
    try:
        return _build_timm_backbone(cfg, output_stride=stride)
    except (AssertionError, TypeError) as error:
        raise UserError(
            f"timm cannot dilate {cfg.MODEL.BACKBONE.TRUNK} to stride {stride}. Choose a ResNet as "
            "MODEL.BACKBONE.TRUNK, and MODEL.SEM_SEG_HEAD.COMMON_STRIDE 8, 16 or 32."
        ) from error


@BACKBONE_REGISTRY.register()
def build_hrnet_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> TimmBackbone:
    """Build HRNet for segmentation: its four branches, unprojected, with bilinear upsampling.

    Args:
        cfg: the config.
        input_shape: unused; ``INPUT.RANGES`` determines the input's channels.
    """
    name = cfg.MODEL.BACKBONE.TRUNK
    if not name.startswith("hrnet"):
        raise UserError(
            f"MODEL.BACKBONE.TRUNK must be one of timm's HRNets, such as hrnet_w48, got {name!r}."
        )
    backbone = _build_timm_backbone(cfg, feature_location="", out_indices=(1, 2, 3, 4))
    for module in backbone.modules():
        if isinstance(module, nn.Upsample):
            module.mode = "bilinear"
    return backbone
