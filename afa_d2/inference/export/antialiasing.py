"""Exportable antialiased resizing.

timm resizes a transformer's position embeddings with antialiasing, which OpenVINO silently ignores.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class MatmulAntialiasingMode(TorchFunctionMode):
    """A context that replaces antialiased bicubic ``F.interpolate`` by two matrix products."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.interpolate and kwargs.get("antialias") and kwargs["mode"] == "bicubic":
            (x,) = args
            height, width = kwargs["size"]
            x = _compute_bicubic_weights(x.shape[2], height) @ x
            return x @ _compute_bicubic_weights(x.shape[3], width).T
        return func(*args, **kwargs)


def _compute_bicubic_weights(input_length: int, output_length: int) -> Tensor:
    """Return the (output_length, input_length) resampling matrix.

    The kernel is Keys' cubic with a = −½, widened by the downsampling factor.
    """
    factor = input_length / torch.ones(output_length, 1).sum()
    centers = (torch.arange(output_length)[:, None] + 0.5) * factor
    offsets = torch.arange(input_length) + 0.5 - centers
    x = (offsets / factor.clamp(min=1)).abs().clamp(max=2)
    weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    return weights / weights.sum(1, keepdim=True)
