"""Region mutual information (RMI; Zhao, Wang, Yang and Cai, NeurIPS 2019)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_POOL_SIZE = 4
_WINDOW_SIZE = 3
_WINDOW_AREA = _WINDOW_SIZE**2
_RIDGE = 5e-4  # added to the covariance's diagonal, to keep it positive definite


def region_mutual_information(logits: Tensor, labels: Tensor, valid: Tensor) -> Tensor:
    """Return the RMI loss, summed over images and classes. It is usually negative.

    It is half the log-determinant, per dimension, of the conditional covariance of the labels' 3×3
    windows given the prediction's, after 4×4 average pooling of both.

    Args:
        logits: (N, K, H, W), float32.
        labels: (N, 1, H, W), int64, in [0, K) everywhere.
        valid: (N, 1, H, W), 1.0 for labelled pixels and 0.0 for ignored ones.
    """
    prediction = _pool(logits.sigmoid() * valid + 1e-6)
    if min(prediction.shape[1:]) < _WINDOW_SIZE:
        return prediction.sum() * 0
    target = _pool_one_hot(labels, valid, num_classes=logits.shape[1])
    covariance = _WindowCovariance.apply(prediction, target)
    identity = torch.eye(2 * _WINDOW_AREA, dtype=covariance.dtype, device=covariance.device)
    # cholesky_ex propagates non-finite values, which the trainer reports, and does not synchronize
    # with the host.
    factor = torch.linalg.cholesky_ex(covariance + _RIDGE * identity).L
    # The last diagonal block is the Cholesky factor of the conditional covariance.
    diagonal = factor.diagonal(dim1=1, dim2=2)[:, _WINDOW_AREA:]
    return (diagonal.log().sum() / _WINDOW_AREA).float()


def _pool(x: Tensor) -> Tensor:
    """(N, K, H, W) → (N·K, H//4 + 1, W//4 + 1)."""
    # Pad explicitly: on CUDA, avg_pool2d's channels-last gradient ignores its `padding` argument
    # (https://github.com/pytorch/pytorch/issues/188344).
    padded = F.pad(x, [_POOL_SIZE // 2] * 4)
    return F.avg_pool2d(padded, _POOL_SIZE).contiguous().flatten(0, 1)


def _pool_one_hot(labels: Tensor, valid: Tensor, num_classes: int) -> Tensor:
    """Return `_pool` of the one-hot labels, by counting the labels in each cell."""

    def split_into_cells(x: Tensor) -> Tensor:
        padded = F.pad(x, [_POOL_SIZE // 2] * 4)
        height, width = (size - size % _POOL_SIZE for size in padded.shape[2:])
        return F.pixel_unshuffle(padded[:, :, :height, :width], _POOL_SIZE)

    weights = split_into_cells(valid) / _POOL_SIZE**2
    batch_size, _, height, width = weights.shape
    fractions = weights.new_zeros(batch_size, num_classes, height, width)
    return fractions.scatter_add_(1, split_into_cells(labels), weights).flatten(0, 1)


class _WindowCovariance(torch.autograd.Function):
    """(M, H, W) prediction and target → (M, 18, 18), the centered products of their nine shifts.

    It uses float64, because the conditional covariance is a small difference of large sums.
    Autograd would do four times the work, by differentiating the target's shifts and both factors.
    """

    @staticmethod
    def forward(ctx: Any, prediction: Tensor, target: Tensor) -> Tensor:
        height, width = (size - _WINDOW_SIZE + 1 for size in target.shape[1:])
        stacked = torch.stack([prediction, target], 1).double()
        windows = stacked.unfold(2, height, 1).unfold(3, width, 1)
        shifts = windows.reshape(len(target), 2 * _WINDOW_AREA, height * width)
        shifts -= shifts.mean(2, keepdim=True)
        ctx.save_for_backward(shifts)
        ctx.size = prediction.shape[1:]
        ctx.dtype = prediction.dtype
        return shifts @ shifts.mT

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        (shifts,) = ctx.saved_tensors
        # `shifts` has zero mean, so the centering contributes no gradient.
        grad_shifts = (grad_output + grad_output.mT)[:, :_WINDOW_AREA] @ shifts
        return F.fold(grad_shifts, ctx.size, _WINDOW_SIZE)[:, 0].to(ctx.dtype), None
