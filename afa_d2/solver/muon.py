"""Muon (Jordan et al., 2024): momentum, orthogonalized so that all directions get equal steps."""

from typing import Any

import torch
from torch import Tensor, nn

# The published quintic Newton-Schulz iteration, which drives singular values towards 1.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATION_COUNT = 5
# An update's RMS over the learning rate: about twice AdamW's, so one learning rate suits both.
_UPDATE_RMS = 0.4
# With more channels, orthogonalizing a layer costs a CPU more than its forward and backward passes.
_CHANNEL_RANGE = range(8, 257)


class Muon(torch.optim.AdamW):
    """AdamW, except for the parameter groups that are marked "orthogonal".

    PyTorch's class takes only matrices, and always computes in bfloat16, which most CPUs emulate.

    Attributes:
        dtype: of the orthogonalization.
    """

    dtype = torch.float32

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group.get("orthogonal")]
        try:
            super().step(closure)
        finally:
            self.param_groups = groups
        # GradScaler leaves it to a fused optimizer to skip an overflowed step, on the device.
        is_finite = getattr(self, "found_inf", 0) == 0
        for group in groups:
            if group.get("orthogonal"):
                self._update_orthogonal_group(group, is_finite)

    def _update_orthogonal_group(self, group: dict[str, Any], is_finite: Tensor | bool) -> None:
        lr = group["lr"] * is_finite
        beta = group["betas"][0]
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            state = self.state[parameter]
            if not state:  # AdamW's `load_state_dict` expects a step in every state
                state.update(exp_avg=torch.zeros_like(parameter), step=torch.zeros(()))
            gradient = parameter.grad.nan_to_num(0, 0, 0)
            momentum = state["exp_avg"].lerp_(gradient, (1 - beta) * is_finite)
            direction = orthogonalize(gradient.lerp(momentum, beta).flatten(1), self.dtype)
            direction *= _UPDATE_RMS * max(direction.shape) ** 0.5
            update = direction.view(parameter.shape).add_(parameter, alpha=group["weight_decay"])
            parameter -= lr * update


def select_muon_parameters(model: nn.Module) -> set[Tensor]:
    """Return the weights of the convolutions between hidden feature maps."""
    # No classifier has this type. Squeeze-and-excitation sees only one vector for each image.
    modules = model.named_modules()
    weights = (x.weight for name, x in modules if type(x) is nn.Conv2d and ".se." not in name)
    return {x for x in weights if len(x) in _CHANNEL_RANGE and x.shape[1] >= _CHANNEL_RANGE.start}


def orthogonalize(matrix: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return a matrix with the same singular vectors, and singular values of about 1.

    Args:
        matrix: (M, N).
        dtype: of the computation. The result has that of ``matrix``.
    """
    a, b, c = _COEFFICIENTS
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if is_tall else matrix
    x = (x / x.norm().clamp(min=1e-12)).to(dtype)
    for _ in range(_ITERATION_COUNT):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.T if is_tall else x).to(matrix.dtype)
