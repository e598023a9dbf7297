"""Registered necks, and the fusion nodes that they are built from."""

from .afa import AFANeck
from .base import NECK_REGISTRY, Neck, build_neck
from .bpnet import BPNetNeck
from .chain import ChainNeck
from .fcn import FCNNeck
from .hrnet import HRNetNeck
from .nodes import NODE_REGISTRY, Nodes
from .unet import UNetNeck

__all__ = [
    "NECK_REGISTRY",
    "NODE_REGISTRY",
    "AFANeck",
    "BPNetNeck",
    "ChainNeck",
    "FCNNeck",
    "HRNetNeck",
    "Neck",
    "Nodes",
    "UNetNeck",
    "build_neck",
]
