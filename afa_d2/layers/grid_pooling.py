"""Adaptive average pooling to several grids at once."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .conv import ConvNormAct
from .norm import BatchNorm, Norm
from .resizing import resize


def pool_to_grids(x: Tensor, grid_sizes: Sequence[int]) -> list[Tensor]:
    """Return ``adaptive_avg_pool2d(x, size)`` for each of ``grid_sizes``.

    It uses two matrix products, which read ``x`` once for all grids and export with a dynamic size.

    Args:
        x: (N, C, H, W).
        grid_sizes: the number of rows and columns of each grid.

    Returns:
        An (N, C, size, size) tensor for each size.
    """
    batch_size, channels, height, width = x.shape
    row_matrix = _build_pooling_matrix(height, grid_sizes, like=x)
    column_matrix = _build_pooling_matrix(width, grid_sizes, like=x)
    pooled_rows = row_matrix @ x.permute(0, 2, 3, 1).reshape(batch_size, height, width * channels)
    pooled_rows = pooled_rows.view(batch_size, sum(grid_sizes), width, channels)
    rows_per_grid = pooled_rows.split(list(grid_sizes), 1)
    matrix_per_grid = column_matrix.split(list(grid_sizes))
    return [
        (matrix @ rows).permute(0, 3, 1, 2)
        for rows, matrix in zip(rows_per_grid, matrix_per_grid, strict=True)
    ]


def _build_pooling_matrix(length: int, grid_sizes: Sequence[int], like: Tensor) -> Tensor:
    """Return (Σ grid_sizes, length), in which each row averages the positions in one cell."""
    cells = [(index, size) for size in grid_sizes for index in range(size)]
    index, size = torch.tensor(cells).to(like.device, non_blocking=True).T[:, :, None]
    position = torch.arange(length, device=like.device)
    inside = ((position + 1) * size > index * length) & (position * size < (index + 1) * length)
    return (inside / inside.float().sum(1, keepdim=True)).to(like.dtype)


class PyramidPooling(nn.Module):
    """Adds context from four pooled grids to (N, C, H, W), each in a quarter of the channels."""

    GRID_SIZES = (1, 2, 3, 6)

    def __init__(self, channels: int, negative_slope: float = 0.0, norm: Norm = BatchNorm) -> None:
        """
        Args:
            channels: C, a multiple of 4.
            negative_slope: slope of the leaky ReLU; 0 selects ReLU.
            norm: builds a normalization layer from a channel count.
        """
        super().__init__()
        self.branches = nn.ModuleList(
            ConvNormAct(channels, channels // len(self.GRID_SIZES), 1, negative_slope, norm=norm)
            for _ in self.GRID_SIZES
        )

    def forward(self, x: Tensor) -> Tensor:
        pairs = zip(self.branches, pool_to_grids(x, self.GRID_SIZES), strict=True)
        return x + torch.cat([resize(branch(grid), x.shape[2:]) for branch, grid in pairs], 1)
