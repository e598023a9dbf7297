"""The encoder of U-Net."""

from itertools import pairwise

from detectron2.config import configurable
from detectron2.modeling import BACKBONE_REGISTRY
from torch import nn

from ...layers import BatchNorm, ConvNormAct, Norm
from .sequential import SequentialBackbone


@BACKBONE_REGISTRY.register()
class UNetEncoder(SequentialBackbone):
    """Five levels at strides 1 to 16. Each has two 3×3 convolutions and doubles the channels."""

    @configurable
    def __init__(
        self,
        *,
        width: int = 64,
        negative_slope: float = 0.0,
        norm: Norm = BatchNorm,
        freeze_at: int = 0,
        bands: int = 3,
    ) -> None:
        """
        Args:
            width: channels of the first level.
            negative_slope: slope of the leaky ReLU; 0 selects ReLU.
            norm: builds a normalization layer from a channel count.
            freeze_at: the last level to freeze; 0 freezes nothing.
            bands: the input's channels.
        """
        widths = [width * 2**level for level in range(5)]
        stages: list[nn.Module] = [
            nn.Sequential(
                nn.MaxPool2d(2) if level else nn.Identity(),
                ConvNormAct(in_channels, out_channels, 3, negative_slope, norm=norm),
                ConvNormAct(out_channels, out_channels, 3, negative_slope, norm=norm),
            )
            for level, (in_channels, out_channels) in enumerate(pairwise([bands, *widths]))
        ]
        super().__init__(stages, widths, first_level=0, freeze_at=freeze_at, bands=bands)
