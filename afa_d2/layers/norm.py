"""The default normalization layer: synchronized batch norm for any device and batch size."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from .sync_batch_norm import apply_sync_batch_norm, get_world_size

# Builds a normalization layer from a channel count.
Norm = Callable[[int], nn.Module]


class BatchNorm(nn.BatchNorm2d):
    """`nn.BatchNorm2d` whose batch statistics are computed over all ranks, on CPUs and GPUs.

    An input with one value per channel has no variance, so it is normalized with the running
    statistics, as in inference.
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    momentum: float

    is_synchronized = True  # if False, each rank uses its local batch statistics
    is_frozen = False

    def freeze(self) -> "BatchNorm":
        """Freeze the weight, the bias and the running statistics, also in training mode."""
        self.is_frozen = True
        return self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> "BatchNorm":
        return super().train(mode and not self.is_frozen)

    @property
    def world_size(self) -> int:
        """The number of ranks that contribute to the batch statistics."""
        return get_world_size() if self.is_synchronized else 1

    def uses_batch_statistics(self, x: Tensor) -> bool:
        """Return whether (N, C, H, W) is normalized with batch statistics, not running ones."""
        return self.training and x.numel() * self.world_size > x.shape[1]

    def forward(self, x: Tensor) -> Tensor:
        if not self.uses_batch_statistics(x):
            return F.batch_norm(
                x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
            )
        if self.world_size > 1:
            return apply_sync_batch_norm(x, self)
        return super().forward(x)
