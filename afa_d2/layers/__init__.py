"""Attention, fusion and scale-space rendering in plain PyTorch, usable in any network.

Shapes use N for the batch size, C for channels, K for classes, and H and W for height and width.
The blocks share two constructor arguments:

- ``negative_slope``: the slope of the leaky ReLU; 0 selects ReLU.
- ``norm``: builds a normalization layer from a channel count, such as ``nn.BatchNorm2d``.
"""

from .attention import ChannelAttention, SpatialAttention
from .conv import Classifier, ConvNormAct, ResidualBlock
from .feature_tap import Probe
from .fusion import BinaryFusion, HierarchicalFusion, MultipleFeatureFusion
from .fusion_variants import AddMultiplyAdd, LinearFusion
from .grid_pooling import PyramidPooling
from .norm import BatchNorm, Norm
from .object_context import ObjectContext
from .rendering import Density, render_weight
from .resizing import LearnedUpsample, resize
from .unary_pairwise import UnaryPairwiseAttention

__all__ = [
    "AddMultiplyAdd",
    "BatchNorm",
    "BinaryFusion",
    "ChannelAttention",
    "Classifier",
    "ConvNormAct",
    "Density",
    "HierarchicalFusion",
    "LearnedUpsample",
    "LinearFusion",
    "MultipleFeatureFusion",
    "Norm",
    "ObjectContext",
    "Probe",
    "PyramidPooling",
    "ResidualBlock",
    "SpatialAttention",
    "UnaryPairwiseAttention",
    "render_weight",
    "resize",
]
