"""Object-contextual representations (OCR; Yuan, Chen and Wang, ECCV 2020)."""

import torch
from torch import Tensor, nn

from .conv import ConvNormAct, ConvOfPair
from .norm import BatchNorm, Norm

# A pixel's weight in a large region underflows in float16, so weights are scaled for the sum.
_WEIGHT_SCALE = 256


class ObjectContext(nn.Module):
    """Augments each pixel's features by attention over the mean features of the classes."""

    def __init__(self, channels: int, negative_slope: float = 0.0, norm: Norm = BatchNorm) -> None:
        """
        Args:
            channels: C, of the input and the output.
            negative_slope: slope of the leaky ReLU; 0 selects ReLU.
            norm: builds a normalization layer from a channel count.
        """
        super().__init__()
        key_channels = channels // 2

        def build_block(in_channels: int, out_channels: int) -> ConvNormAct:
            return ConvNormAct(in_channels, out_channels, 1, negative_slope, norm=norm)

        self.query = nn.Sequential(
            build_block(channels, key_channels), build_block(key_channels, key_channels)
        )
        self.key = nn.Sequential(
            build_block(channels, key_channels), build_block(key_channels, key_channels)
        )
        self.value = build_block(channels, key_channels)
        self.widen = build_block(key_channels, channels)
        self.merge = ConvOfPair(2 * channels, channels, 1, negative_slope, norm=norm)

    def forward(self, pixels: Tensor, regions: Tensor) -> Tensor:
        """Return the augmented (N, C, H, W) features.

        Args:
            pixels: (N, C, H, W) features.
            regions: (N, K, H, W) coarse logits.
        """
        keys, values = self.compute_keys_and_values(pixels, regions)
        return self.attend(pixels, keys, values)

    def compute_keys_and_values(self, pixels: Tensor, regions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the classes' keys, (N, K, C/2), and values, (N, K, C), from their mean features.

        Args:
            pixels: (N, C, H, W) features.
            regions: (N, K, H, W) coarse logits. Their spatial softmax weights the means.
        """
        weights = regions.flatten(2).contiguous().softmax(2, dtype=torch.float32) * _WEIGHT_SCALE
        means = torch.bmm(weights.to(pixels.dtype), _flatten_pixels(pixels)) / _WEIGHT_SCALE
        class_features = means.unsqueeze(2).permute(0, 3, 1, 2)
        keys = _flatten_pixels(self.key(class_features))
        keys = keys * keys.shape[2] ** -0.5
        # Attention weights sum to 1, so the projection can be applied to K values, not H·W pixels.
        values = _flatten_pixels(self.widen.conv(self.value(class_features)))
        return keys, values

    def attend(self, pixels: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Return the augmented (N, C, H, W) features.

        Args:
            pixels: (N, C, H, W) features.
            keys, values: (N, K, C/2) and (N, K, C), from `describe_classes`.
        """
        # In the (N, K, H·W) layout, the softmax over the classes is vectorized along the pixels.
        attention = torch.bmm(keys, _flatten_pixels(self.query(pixels)).mT).softmax(1)
        context = torch.bmm(attention.mT, values).unflatten(1, pixels.shape[2:])
        return self.merge(self.widen.apply_norm_act(context.permute(0, 3, 1, 2)), pixels)


def _flatten_pixels(x: Tensor) -> Tensor:
    """(N, C, H, W) → (N, H·W, C); a view if ``x`` is channels-last."""
    return x.permute(0, 2, 3, 1).flatten(1, 2)
