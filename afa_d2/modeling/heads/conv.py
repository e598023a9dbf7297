"""Heads that classify each pixel from its local neighbourhood, as main or auxiliary heads."""

from collections.abc import Sequence
from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from ...layers import BatchNorm, Classifier, ConvNormAct, Norm, resize
from ...layers.resizing import upsample_fading
from ...utils.errors import UserError
from ..norms import get_head_norm
from ..options import get_negative_slope
from .base import Head, HeadOutput
from .detectron2_adapter import register_head


@register_head
class LinearHead(Head):
    """A 1×1 classifier, upsampling and log-softmax: the head of DLA-Up and boundary models."""

    gives_log_probabilities = True

    @configurable
    def __init__(self, input_shape: ShapeSpec, *, num_classes: int) -> None:
        """
        Args:
            input_shape: the channels and stride of the input.
            num_classes: K, the channels of the logits.
        """
        super().__init__()
        self.num_classes = num_classes
        self.output_shape = input_shape
        self.classifier = Classifier(input_shape.channels, num_classes)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        return {"input_shape": input_shape, "num_classes": cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES}

    def forward(self, x: Tensor, feature_size: Sequence[int] | None = None) -> HeadOutput:
        """
        Args:
            x: (N, C, H, W).
            feature_size: the height and width of the returned features; None omits them.
        """
        features = None if feature_size is None else resize(x, feature_size)
        return HeadOutput(self.classifier(x), features, coarse_logits=None)

    def postprocess_logits(self, logits: Tensor) -> Tensor:
        return compute_log_probabilities(logits, self.output_shape.stride)


@register_head
class ConvHead(Head):
    """An optional convolution, dropout and a classifier: the head of FCN."""

    @configurable
    def __init__(
        self,
        input_shape: ShapeSpec,
        *,
        num_classes: int,
        width: int,
        kernel_size: int = 3,
        dropout: float = 0.0,
        logit_scale: float = 1.0,
        negative_slope: float = 0.0,
        norm: Norm = BatchNorm,
    ) -> None:
        """
        Args:
            input_shape: the channels and stride of the input.
            num_classes: K, the channels of the logits.
            width: the convolution's output channels; 0 omits the convolution.
            kernel_size: of the convolution, an odd number.
            dropout: the probability of dropping a channel before the classifier.
            logit_scale: multiplies the classifier's input.
            negative_slope: slope of the leaky ReLU; 0 selects ReLU.
            norm: builds a normalization layer from a channel count.
        """
        super().__init__()
        if kernel_size < 1 or kernel_size % 2 == 0:
            raise UserError(
                f"MODEL.SEM_SEG_HEAD.KERNEL_SIZE must be a positive odd number, got {kernel_size}."
            )
        if logit_scale <= 0:
            raise UserError(f"MODEL.SEM_SEG_HEAD.LOGIT_SCALE must be positive, got {logit_scale}.")
        channels = input_shape.channels
        self.logit_scale = logit_scale
        self.num_classes = num_classes
        self.output_shape = ShapeSpec(channels=width or channels, stride=input_shape.stride)
        self.pixels: nn.Module = nn.Identity()
        if width:
            self.pixels = ConvNormAct(channels, width, kernel_size, negative_slope, norm=norm)
        self.dropout = nn.Dropout2d(dropout)
        self.classifier = Classifier(width or channels, num_classes)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        head = cfg.MODEL.SEM_SEG_HEAD
        return {
            "input_shape": input_shape,
            "num_classes": head.NUM_CLASSES,
            "width": head.CONVS_DIM,
            "kernel_size": head.KERNEL_SIZE,
            "dropout": head.DROPOUT,
            "logit_scale": head.LOGIT_SCALE,
            "negative_slope": get_negative_slope(cfg),
            "norm": get_head_norm(cfg),
        }

    def forward(self, x: Tensor, feature_size: Sequence[int] | None = None) -> HeadOutput:
        """
        Args:
            x: (N, C, H, W).
            feature_size: the height and width of the returned features; None omits them.
        """
        x = self.pixels(x)
        features = None if feature_size is None else resize(x, feature_size)
        x = self.dropout(x)
        if self.logit_scale != 1:
            # Scale the input, not the logits, so that the bias still encodes the class prior.
            x = x * self.logit_scale
        return HeadOutput(self.classifier(x), features, coarse_logits=None)


class _LinearStageHead(Classifier):
    def __init__(self, input_shape: ShapeSpec, num_classes: int) -> None:
        super().__init__(input_shape.channels, num_classes)
        self.input_stride = input_shape.stride

    def postprocess_logits(self, logits: Tensor) -> Tensor:
        return compute_log_probabilities(logits, self.input_stride)


class _ConvStageHead(ConvHead):
    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x).logits


def build_stage_head(cfg: CfgNode, input_shape: ShapeSpec) -> nn.Module:
    """Build the auxiliary head of one stage of the neck.

    Args:
        cfg: the config. ``MODEL.SEM_SEG_HEAD.AUX_CONVS_DIM`` 0 selects a linear classifier.
        input_shape: the channels and stride of the stage.

    Returns:
        A module from (N, C, H, W) to (N, K, H, W) logits, with a ``postprocess_logits`` method.
    """
    head = cfg.MODEL.SEM_SEG_HEAD
    if not head.AUX_CONVS_DIM:
        return _LinearStageHead(input_shape, head.NUM_CLASSES)
    return _ConvStageHead(cfg, input_shape, width=head.AUX_CONVS_DIM, kernel_size=3)


def compute_log_probabilities(logits: Tensor, stride: int) -> Tensor:
    """Upsample logits to the image's resolution, and apply log-softmax.

    The authors pass log-probabilities, not logits, to their sigmoid loss, and their checkpoints
    were trained that way.

    Args:
        logits: (N, K, H, W).
        stride: the upsampling factor.

    Returns:
        (N, K, stride·H, stride·W).
    """
    if stride > 1:
        logits = upsample_fading(logits, stride)
    return logits.log_softmax(1)
