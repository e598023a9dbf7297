"""Registered backbones, necks, heads and scale fusions, and the network that composes them."""

from .acceleration import accelerate
from .backbones import AFABackbone, TimmBackbone, build_dla_backbone
from .heads import ConvHead, Head, LinearHead, OCRHead
from .meta_arch import MultiScaleSegmentor
from .necks import NECK_REGISTRY, NODE_REGISTRY, AFANeck, Neck, Nodes
from .network import Segmentor
from .scale_fusion import SCALE_FUSION_REGISTRY, ScaleFusion, ScaleSpaceRendering

__all__ = [
    "NECK_REGISTRY",
    "NODE_REGISTRY",
    "SCALE_FUSION_REGISTRY",
    "AFABackbone",
    "AFANeck",
    "ConvHead",
    "Head",
    "LinearHead",
    "MultiScaleSegmentor",
    "Neck",
    "Nodes",
    "OCRHead",
    "ScaleFusion",
    "ScaleSpaceRendering",
    "Segmentor",
    "TimmBackbone",
    "accelerate",
    "build_dla_backbone",
]
