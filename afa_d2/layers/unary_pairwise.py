"""BPNet's parallel unary and pairwise attention."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .conv import ConvNormAct, ConvOfPair
from .feature_tap import Probe
from .grid_pooling import pool_to_grids
from .norm import BatchNorm, Norm


class PairwiseAttention(nn.Module):
    """The asymmetric pyramid non-local block (Zhu et al., 2019), on (N, C, H, W).

    Each pixel attends to the 110 cells of four pooled grids instead of to all pixels.
    """

    GRID_SIZES = (1, 3, 6, 8)

    def __init__(
        self,
        channels: int,
        negative_slope: float = 0.0,
        dropout: float = 0.05,
        norm: Norm = BatchNorm,
    ) -> None:
        """
        Args:
            channels: C, of the input and the output.
            negative_slope: slope of the leaky ReLU; 0 selects ReLU.
            dropout: the probability of dropping an output channel.
            norm: builds a normalization layer from a channel count.
        """
        super().__init__()
        key_channels = channels // 4
        self.query_and_key = ConvNormAct(channels, key_channels, 1, negative_slope, norm=norm)
        self.value = nn.Conv2d(channels, key_channels, 1)
        self.widen = nn.Conv2d(key_channels, channels, 1)
        self.merge = ConvOfPair(2 * channels, channels, 1, negative_slope, norm=norm)
        self.dropout = nn.Dropout2d(dropout)

    def forward(self, x: Tensor) -> Tensor:
        query = self.query_and_key(x)
        context = F.scaled_dot_product_attention(
            query=_flatten_to_tokens(query),
            key=self._pool_to_tokens(query),
            value=self._pool_to_tokens(self.value(x)),
        )
        batch_size, channels, height, width = query.shape
        context = context.reshape(batch_size, height, width, channels).permute(0, 3, 1, 2)
        return self.dropout(self.merge(self.widen(context), x))

    def _pool_to_tokens(self, x: Tensor) -> Tensor:
        """(N, C, H, W) → (N, 1, 110, C)."""
        grids = pool_to_grids(x, self.GRID_SIZES)
        return torch.cat([_flatten_to_tokens(grid) for grid in grids], 2)


def _flatten_to_tokens(x: Tensor) -> Tensor:
    """(N, C, H, W) → (N, 1, H·W, C)."""
    return x.permute(0, 2, 3, 1).flatten(1, 2)[:, None]


class UnaryPairwiseAttention(nn.Module):
    """The sum of an element-wise gate, which preserves thin structures, and `PairwiseAttention`."""

    def __init__(self, channels: int, negative_slope: float = 0.0, norm: Norm = BatchNorm) -> None:
        """
        Args:
            channels: C, of the (N, C, H, W) input and the output.
            negative_slope: slope of the leaky ReLU; 0 selects ReLU.
            norm: builds a normalization layer from a channel count.
        """
        super().__init__()
        self.gate = nn.Conv2d(channels, channels, 3, padding=1, groups=channels)
        self.non_local = PairwiseAttention(channels, negative_slope, norm=norm)
        self.unary = Probe()
        self.pairwise = Probe()
        self.both = Probe()

    def forward(self, x: Tensor) -> Tensor:
        unary = self.unary(x.addcmul(x, self.gate(x).sigmoid()))
        return self.both(unary + self.pairwise(self.non_local(x)))
