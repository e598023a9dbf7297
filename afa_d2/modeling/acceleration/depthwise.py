"""Gradients of depthwise convolutions as forward convolutions, which oneDNN has kernels for.

In bfloat16 it falls back to reference code for the input's gradient at a stride, and for the
weights' gradient beyond 3×3: that is 40% of a MobileNet's update.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight


def has_slow_gradient(conv: nn.Module) -> bool:
    if type(conv) is not nn.Conv2d or not 1 < conv.groups == conv.in_channels == conv.out_channels:
        return False
    side, step = conv.kernel_size[0], conv.stride[0]
    shape = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.padding_mode
    is_usual = shape == ((side, side), (step, step), (side // 2, side // 2), (1, 1), "zeros")
    return is_usual and side % 2 == 1 and conv.bias is None and (side > 3 or step > 1)


def depthwise(conv: Any, x: Tensor) -> Tensor:
    if not (x.is_cpu and x.dtype == torch.bfloat16):
        return conv(x)
    return _Depthwise.apply(x, conv.weight.to(x.dtype), conv.stride[0])


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride = stride
        return F.conv2d(x, weight, None, stride, weight.shape[2] // 2, groups=len(weight))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        (x, weight), stride = ctx.saved_tensors, ctx.stride
        channels, side = len(weight), weight.shape[2]
        spread = upstream
        if stride > 1:
            spread = torch.zeros_like(x)
            spread[..., ::stride, ::stride] = upstream
        to_x = F.conv2d(spread, weight.flip(2, 3), padding=side // 2, groups=channels)
        return to_x, weight_gradient(x, upstream, side, stride, side // 2), None


def weight_gradient(x: Tensor, upstream: Tensor, side: int, stride: int, padding: int) -> Tensor:
    """(C, 1, side, side), for the input (N, C, H, W) and the gradient of the output."""
    batch, channels, height, width = x.shape
    shape = channels, 1, side, side
    if side <= 3:
        return conv2d_weight(x, shape, upstream, stride, padding, groups=channels)
    # Each map of each image is correlated with its own gradient.
    maps = x.permute(2, 3, 0, 1).reshape(1, height, width, -1).permute(0, 3, 1, 2)
    filters = upstream.reshape(batch * channels, 1, *upstream.shape[2:])
    each = F.conv2d(maps, filters, None, 1, padding, stride, len(filters))
    return each[..., :side, :side].reshape(batch, *shape).sum(0)
