"""The OCR segmentation head."""

from collections.abc import Sequence
from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from ...layers import BatchNorm, Classifier, ConvNormAct, Norm, ObjectContext, resize
from ...utils.errors import UserError
from ..norms import get_head_norm
from ..options import get_negative_slope
from .base import Head, HeadOutput
from .detectron2_adapter import register_head


@register_head
class OCRHead(Head):
    """Predicts coarse logits, and refines them with object-contextual representations."""

    @configurable
    def __init__(
        self,
        input_shape: ShapeSpec,
        *,
        num_classes: int,
        width: int = 256,
        dropout: float = 0.05,
        negative_slope: float = 0.0,
        norm: Norm = BatchNorm,
    ) -> None:
        """
        Args:
            input_shape: the channels and stride of the input.
            num_classes: K, the channels of the logits.
            width: channels of the pixel features, at least 2.
            dropout: the probability of dropping a channel before the classifier.
            negative_slope: slope of the leaky ReLU; 0 selects ReLU.
            norm: builds a normalization layer from a channel count.
        """
        super().__init__()
        if width < 2:
            raise UserError(f"MODEL.SEM_SEG_HEAD.CONVS_DIM must be >= 2 for OCRHead, got {width}.")
        channels = input_shape.channels
        self.num_classes = num_classes
        self.output_shape = ShapeSpec(channels=width, stride=input_shape.stride)
        # These two biases are redundant before a norm, but the authors' checkpoints hold them.
        self.pixels = ConvNormAct(channels, width, 3, negative_slope, bias=True, norm=norm)
        self.coarse = nn.Sequential(
            ConvNormAct(channels, channels, 1, negative_slope, bias=True, norm=norm),
            Classifier(channels, num_classes),
        )
        self.context = ObjectContext(width, negative_slope, norm)
        self.dropout = nn.Dropout2d(dropout)
        self.classifier = Classifier(width, num_classes)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        return {
            "input_shape": input_shape,
            "num_classes": cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES,
            "width": cfg.MODEL.SEM_SEG_HEAD.CONVS_DIM,
            "dropout": cfg.MODEL.SEM_SEG_HEAD.DROPOUT,
            "negative_slope": get_negative_slope(cfg),
            "norm": get_head_norm(cfg),
        }

    def forward(self, x: Tensor, feature_size: Sequence[int] | None = None) -> HeadOutput:
        """
        Args:
            x: (N, C, H, W).
            feature_size: the height and width of the returned features; None omits them.
        """
        coarse_logits = self.coarse(x)
        x = self.dropout(self.context(self.pixels(x), coarse_logits))
        features = None if feature_size is None else resize(x, feature_size)
        return HeadOutput(self.classifier(x), features, coarse_logits)
