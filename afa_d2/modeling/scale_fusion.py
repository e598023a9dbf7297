"""Modules that weight the predictions of several image scales."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.utils.registry import Registry
from torch import Tensor, nn

from ..layers import BatchNorm, Density, Norm, resize
from ..layers.attention import SpatialScore
from .norms import get_head_norm
from .options import get_negative_slope

SCALE_FUSION_REGISTRY = Registry("SCALE_FUSION")
SCALE_FUSION_REGISTRY.__doc__ = "`ScaleFusion`s, built as ``fusion(cfg, head.output_shape)``."

# `NormalisedRendering` starts with a density of softplus(-3) ≈ 0.05 at every scale.
_INITIAL_DENSITY_LOGIT = -3.0


class ScaleFusion(nn.Module):
    """Base class of the scale fusions.

    ``forward(features, size)`` takes the head's (N, C, h, w) features at one image scale, and their
    size at scale 1. It returns the (N, 1, *size) density for `layers.render_weight`. `from_config`
    passes ``input_shape``, ``width``, ``negative_slope`` and ``norm`` to the constructor.

    Attributes:
        reads_resized: whether ``features`` is resized to ``size`` before the call.
        last_is_opaque: whether the largest scale gets all the remaining weight, with no density.
        is_normalised: whether the scales' weights are divided by their sum.
    """

    reads_resized = True
    last_is_opaque = False
    is_normalised = False

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        return {
            "input_shape": input_shape,
            "width": cfg.MODEL.SCALE_FUSION.WIDTH,
            "negative_slope": get_negative_slope(cfg),
            "norm": get_head_norm(cfg),
        }


@SCALE_FUSION_REGISTRY.register()
def Average(cfg: CfgNode, input_shape: ShapeSpec) -> None:
    """No module: all scales get the same weight."""


@SCALE_FUSION_REGISTRY.register()
class ScaleSpaceRendering(ScaleFusion):
    """One density network for all scales, as in the paper."""

    @configurable
    def __init__(
        self,
        input_shape: ShapeSpec,
        *,
        width: int = 0,
        negative_slope: float = 0.0,
        norm: Norm = BatchNorm,
    ) -> None:
        """
        Args:
            input_shape: the shape of the head's features.
            width: hidden channels; 0 uses the input's.
            negative_slope: slope of the leaky ReLU; 0 selects ReLU.
            norm: builds a normalization layer from a channel count.
        """
        super().__init__()
        self.density = Density(input_shape.channels, negative_slope, width, norm)

    def forward(self, features: Tensor, size: Sequence[int]) -> Tensor:
        """
        Args:
            features: (N, C, h, w), the head's features at one image scale.
            size: the height and width of the density.
        """
        return self.density(features)


@SCALE_FUSION_REGISTRY.register()
class NormalisedRendering(ScaleFusion):
    """SSR whose weights sum to 1 and are initially almost equal, as in an average."""

    is_normalised = True

    @configurable
    def __init__(
        self,
        input_shape: ShapeSpec,
        *,
        width: int = 0,
        negative_slope: float = 0.0,
        norm: Norm = BatchNorm,
    ) -> None:
        """
        Args:
            input_shape: the shape of the head's features.
            width: hidden channels; 0 uses the input's.
            negative_slope: slope of the leaky ReLU; 0 selects ReLU.
            norm: builds a normalization layer from a channel count.
        """
        super().__init__()
        self.thinness = SpatialScore(input_shape.channels, negative_slope, width, norm)
        nn.init.zeros_(self.thinness.layers[-1].get_parameter("weight"))

    def forward(self, features: Tensor, size: Sequence[int]) -> Tensor:
        """
        Args:
            features: (N, C, h, w), the head's features at one image scale.
            size: the height and width of the density.
        """
        # A low density barely attenuates the next scale. The epsilon keeps the weights' sum > 0.
        return F.softplus(_INITIAL_DENSITY_LOGIT - self.thinness(features).float()) + 1e-6


@SCALE_FUSION_REGISTRY.register()
class HierarchicalAttention(ScaleFusion):
    """HMA (Tao et al., 2020): a sigmoid attention blends each scale with all larger ones.

    This equals rendering with the softplus of the score as the density, and an opaque last scale.
    """

    reads_resized = False
    last_is_opaque = True

    @configurable
    def __init__(
        self,
        input_shape: ShapeSpec,
        *,
        width: int = 0,
        negative_slope: float = 0.0,
        norm: Norm = BatchNorm,
    ) -> None:
        """
        Args:
            input_shape: the shape of the head's features.
            width: hidden channels; 0 uses the input's.
            negative_slope: slope of the leaky ReLU; 0 selects ReLU.
            norm: builds a normalization layer from a channel count.
        """
        super().__init__()
        self.score = SpatialScore(input_shape.channels, negative_slope, width, norm)

    def forward(self, features: Tensor, size: Sequence[int]) -> Tensor:
        """
        Args:
            features: (N, C, h, w), the head's features at one image scale.
            size: the height and width of the density.
        """
        return F.softplus(resize(self.score(features).float(), size))
