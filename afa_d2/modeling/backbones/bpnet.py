"""The stem of BPNet."""

from detectron2.config import configurable
from detectron2.modeling import BACKBONE_REGISTRY
from torch import nn

from ...layers import BatchNorm, ConvNormAct, Norm
from .sequential import SequentialBackbone


@BACKBONE_REGISTRY.register()
class BPNetStem(SequentialBackbone):
    """Outputs one feature map at stride 4, from which `BPNetNeck` builds its pyramid."""

    @configurable
    def __init__(
        self,
        *,
        width: int = 32,
        negative_slope: float = 0.0,
        norm: Norm = BatchNorm,
        freeze_at: int = 0,
        bands: int = 3,
    ) -> None:
        """
        Args:
            width: channels of the output.
            negative_slope: slope of the leaky ReLU; 0 selects ReLU.
            norm: builds a normalization layer from a channel count.
            freeze_at: the last level to freeze; 0 freezes nothing.
            bands: the input's channels.
        """
        stem = nn.Sequential(
            ConvNormAct(bands, width // 2, 3, negative_slope, stride=2, norm=norm),
            ConvNormAct(width // 2, width // 2, 3, negative_slope, norm=norm),
            ConvNormAct(width // 2, width, 3, negative_slope, norm=norm),
            nn.MaxPool2d(3, 2, 1),
        )
        super().__init__([stem], [width], first_level=2, freeze_at=freeze_at, bands=bands)
