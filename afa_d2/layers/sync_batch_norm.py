"""Training-mode batch normalization, synchronized over any number of ranks.

`nn.SyncBatchNorm` does not support CPUs, and on a GPU it synchronizes with the host in every layer.
Both autograd functions here can also recompute their output from their saved tensors, with
``ctx.recompute_output(ctx)``, so that the output need not be saved.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, distributed

# PyTorch's CPU kernel sums a channels-last tensor in one float32 accumulator per channel, which
# loses precision on large tensors. The pixels are therefore split over about this many in total.
_ACCUMULATOR_COUNT = 4096


class _BatchStatistics(NamedTuple):
    value_count: float  # per channel, over all ranks
    mean: Tensor  # (C,)
    variance: Tensor  # (C,), biased


def get_world_size() -> int:
    """Return the number of ranks, or 1 without a process group."""
    return distributed.get_world_size() if distributed.is_initialized() else 1


def apply_sync_batch_norm(x: Tensor, norm: Any) -> Tensor:
    """Normalize ``x`` with the batch statistics, and update the running statistics of ``norm``.

    Args:
        x: (N, C, H, W), this rank's part of the batch.
        norm: a `BatchNorm`.

    Returns:
        (N, C, H, W).
    """
    norm.num_batches_tracked += 1
    function = _CpuSyncBatchNorm if x.is_cpu else _GpuSyncBatchNorm
    return function.apply(_make_contiguous(x, like=x), norm.weight, norm.bias, norm)


def _make_contiguous(x: Tensor, like: Tensor) -> Tensor:
    """Return ``x`` in the memory format of ``like``. Mixed formats select slow kernels."""
    is_channels_last = like.stride(1) == 1
    memory_format = torch.channels_last if is_channels_last else torch.contiguous_format
    return x.contiguous(memory_format=memory_format)


class _GpuSyncBatchNorm(torch.autograd.Function):
    """Calls the same CUDA kernels as `nn.SyncBatchNorm`, in the same order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: Any) -> Tensor:
        if norm.world_size == 1:
            counts = None
            output, mean, inverse_std = torch.native_batch_norm(
                x, weight, bias, norm.running_mean, norm.running_var, True, norm.momentum, norm.eps
            )
        else:
            channels = x.shape[1]
            mean, inverse_std = torch.batch_norm_stats(x, norm.eps)
            count = mean.new_full((1,), x.numel() // channels)
            local = torch.cat([mean, inverse_std, count])
            gathered = local.new_empty(norm.world_size * len(local))
            distributed.all_gather_into_tensor(gathered, local)
            means, inverse_stds, counts = gathered.view(norm.world_size, -1).split(channels, 1)
            mean, inverse_std = torch.batch_norm_gather_stats_with_counts(
                x,
                means,
                inverse_stds,
                norm.running_mean,
                norm.running_var,
                norm.momentum,
                norm.eps,
                counts.view(-1),
            )
            output = torch.batch_norm_elemt(x, weight, bias, mean, inverse_std, norm.eps)
        ctx.save_for_backward(x, weight, bias, mean, inverse_std, counts)
        ctx.eps = norm.eps
        ctx.recompute_output = _GpuSyncBatchNorm.recompute_output
        return output

    @staticmethod
    def recompute_output(ctx: Any) -> Tensor:
        x, weight, bias, mean, inverse_std, _ = ctx.saved_tensors
        return torch.batch_norm_elemt(x, weight, bias, mean, inverse_std, ctx.eps)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, _, mean, inverse_std, counts = ctx.saved_tensors
        grad_output = _make_contiguous(grad_output, like=x)
        if counts is None:
            output_mask = [True, True, True]
            grad_input, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
                grad_output, x, weight, None, None, mean, inverse_std, True, ctx.eps, output_mask
            )
            return grad_input, grad_weight, grad_bias, None
        sum_dy, sum_dy_xmu, grad_weight, grad_bias = torch.batch_norm_backward_reduce(
            grad_output, x, mean, inverse_std, weight, True, True, True
        )
        sums = torch.cat([sum_dy, sum_dy_xmu])
        distributed.all_reduce(sums)
        sum_dy, sum_dy_xmu = sums.split(len(mean))
        grad_input = torch.batch_norm_backward_elemt(
            grad_output, x, mean, inverse_std, weight, sum_dy, sum_dy_xmu, counts.int()
        )
        return grad_input, grad_weight, grad_bias, None


class _CpuSyncBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: Any) -> Tensor:
        count, mean, variance = _compute_batch_statistics(x, norm.world_size)
        unbiased_variance = variance * (count / (count - 1))
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(unbiased_variance, norm.momentum)
        ctx.save_for_backward(x, mean, variance, weight, bias)
        ctx.count = count
        ctx.eps = norm.eps
        ctx.is_single_rank = norm.world_size == 1
        ctx.recompute_output = _CpuSyncBatchNorm.recompute_output
        return F.batch_norm(x, mean, variance, weight, bias, eps=norm.eps)

    @staticmethod
    def recompute_output(ctx: Any) -> Tensor:
        x, mean, variance, weight, bias = ctx.saved_tensors
        return F.batch_norm(x, mean, variance, weight, bias, eps=ctx.eps)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, variance, weight, _ = ctx.saved_tensors
        inverse_std = torch.rsqrt(variance + ctx.eps)
        grad_output = _make_contiguous(grad_output, like=x)
        # The kernel's input gradient uses local sums, so it is correct only for a single rank.
        output_mask = [ctx.is_single_rank, True, True]
        grad_input, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
            grad_output, x, weight, None, None, mean, inverse_std, True, ctx.eps, output_mask
        )
        if not ctx.is_single_rank:
            sums = torch.stack([grad_weight, grad_bias])
            distributed.all_reduce(sums)
            gain = weight * inverse_std
            slope, shift = -gain * sums / ctx.count
            grad_input = F.batch_norm(x, mean, variance, slope, shift, eps=ctx.eps)
            grad_input.addcmul_(grad_output, gain[:, None, None])
        return grad_input, grad_weight, grad_bias, None


def _compute_batch_statistics(x: Tensor, world_size: int) -> _BatchStatistics:
    """Return the per-channel statistics of (N, C, H, W) over ``world_size`` ranks."""
    channels = x.shape[1]
    local_count = x.numel() // channels
    # The largest power of two that divides `local_count` and fits `_ACCUMULATOR_COUNT`.
    max_group_count = max(_ACCUMULATOR_COUNT // channels, 1)
    group_count = math.gcd(local_count, 2 ** (max_group_count.bit_length() - 1))
    columns = x.permute(0, 2, 3, 1).reshape(-1, group_count * channels)

    # The kernel returns the dtype of its running statistics, which are otherwise unused here.
    dtype = torch.promote_types(x.dtype, torch.float32)
    unused = columns.new_zeros(group_count * channels, dtype=dtype)
    group_statistics = torch.batch_norm_update_stats(columns, unused, unused.clone(), 0.0)
    means, variances = torch.stack(group_statistics).view(2, group_count, channels).double()

    # The rows of `sums` are Σ1, Σx and Σx².
    moments = torch.stack([torch.ones_like(means), means, variances + means**2])
    sums = moments.mean(1) * local_count
    if world_size > 1:
        distributed.all_reduce(sums)
    mean, mean_square = sums[1:] / sums[0]
    variance = (mean_square - mean**2).clamp(min=0)
    return _BatchStatistics(sums[0, 0].item(), mean.to(dtype), variance.to(dtype))
