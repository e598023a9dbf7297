"""Forms of single layers that are faster, or keep less for the backward pass."""

from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...layers import BatchNorm, LearnedUpsample
from ...layers.attention import GlobalPools
from ...layers.conv import ConvOfPair
from ...layers.fusion import Gate
from ...layers.sync_batch_norm import apply_sync_batch_norm
from .depthwise import weight_gradient


def recomputable_norm(norm: BatchNorm, x: Tensor) -> Tensor:
    """The form whose output `saving_memory` need not keep. MPS lacks its kernels."""
    return (
        apply_sync_batch_norm(x, norm)
        if norm.uses_batch_statistics(x) and not x.is_mps
        else norm(x)
    )


def pools_by_rows(pools: GlobalPools, x: Tensor) -> tuple[Tensor, Tensor]:
    """In 16 bits on a CPU, pooling each row first is twenty times as fast."""
    if not x.is_cpu or x.dtype == torch.float32:
        return pools(x)
    row = (1, x.shape[3])
    return F.max_pool2d(x, row).amax(2, True), F.avg_pool2d(x, row).mean(2, True)


def conv_of_pair(block: ConvOfPair, first: Tensor, second: Tensor) -> Tensor:
    """As a sum of two convolutions, which keeps no copy of the maps."""
    conv = block.conv
    weights = conv.weight.split([first.shape[1], second.shape[1]], 1)
    total = conv._conv_forward(first, weights[0], conv.bias)
    return block.apply_norm_act(total.add_(conv._conv_forward(second, weights[1], None)))


def lean_gate(gate: Gate, low: Tensor, *others: Tensor) -> Tensor:
    return _Gate.apply(low, *(x.to(low.dtype) for x in others))


class _Gate(torch.autograd.Function):
    """`Gate`, keeping none of the products for the backward pass."""

    @staticmethod
    def forward(ctx: Any, low: Tensor, high: Tensor, spatial: Tensor, channel: Tensor) -> Tensor:
        ctx.save_for_backward(low, high, spatial, channel)
        return (low * channel).lerp_(high * (1 - channel), spatial)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        low, high, spatial, channel = ctx.saved_tensors
        # The result is channel·low + spatial·high − spatial·channel·(low + high).
        both = (low + high).mul_(upstream)
        to_spatial = (upstream * high).addcmul_(both, channel, value=-1).sum(1, keepdim=True)
        to_channel = (upstream * low).addcmul_(both, spatial, value=-1)
        if low.is_cpu:  # as in `pools_by_rows`
            to_channel = F.avg_pool2d(to_channel, (1, low.shape[3]), divisor_override=1)
        through_high = upstream * spatial
        to_low = (upstream - through_high).mul_(channel)
        return to_low, through_high.mul_(1 - channel), to_spatial, to_channel.sum((2, 3), True)


def upsample_by_phases(layer: LearnedUpsample, x: Tensor) -> Tensor:
    """oneDNN has no fast depthwise transposed convolution in bfloat16; this is 5× as fast."""
    if not (x.is_cpu and x.dtype == torch.bfloat16):
        return layer(x)
    with torch.autocast("cpu", enabled=False):
        return _UpsampleByPhases.apply(x, layer.weight.to(x.dtype))


class _UpsampleByPhases(torch.autograd.Function):
    """`LearnedUpsample` as a 2×2 convolution for each of the four output phases."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        batch, channels, height, width = x.shape
        out = x.new_empty(batch, 2 * height, 2 * width, channels).permute(0, 3, 1, 2)
        taps = weight.flip(2, 3)
        for row, column in product((0, 1), repeat=2):
            phase = F.conv2d(x, taps[:, :, row::2, column::2], padding=1, groups=channels)
            out[:, :, row::2, column::2] = phase[:, :, row : row + height, column : column + width]
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        to_x = F.conv2d(upstream, weight, stride=2, padding=1, groups=len(weight))
        return to_x, weight_gradient(upstream, x, 4, 2, 1)
