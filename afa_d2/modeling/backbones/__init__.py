"""Registered backbones. A trunk's feature map at stride 2ⁿ is named ``level<n>``."""

from .afa import AFABackbone, build_afa_backbone, build_afa_pyramid_backbone
from .bpnet import BPNetStem
from .build import build_dilated_backbone, build_dla_backbone, build_hrnet_backbone, uses_timm
from .hybrid import HybridBackbone
from .timm_backbone import TimmBackbone
from .unet import UNetEncoder

__all__ = [
    "AFABackbone",
    "BPNetStem",
    "HybridBackbone",
    "TimmBackbone",
    "UNetEncoder",
    "build_afa_backbone",
    "build_afa_pyramid_backbone",
    "build_dilated_backbone",
    "build_dla_backbone",
    "build_hrnet_backbone",
    "uses_timm",
]
