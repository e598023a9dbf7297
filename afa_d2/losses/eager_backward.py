"""Computing a loss's gradient in the forward pass, to free its full-size temporaries early."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def call_with_eager_backward(loss_function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Return ``loss_function(*inputs)``, saving only its input gradients for the backward pass.

    Unlike activation checkpointing, this recomputes nothing.

    Args:
        loss_function: returns a scalar. It must use every input that requires a gradient, and
            depend on trainable parameters only through ``inputs``.
        inputs: tensors of any shape.
    """
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in inputs)):
        return loss_function(*inputs)
    return _EagerBackward.apply(loss_function, *inputs)


class _EagerBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss_function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        leaves = [x.detach().requires_grad_(x.requires_grad) for x in inputs]
        with torch.enable_grad():
            loss = loss_function(*leaves)
        differentiable = [x for x in leaves if x.requires_grad]
        gradients = iter(torch.autograd.grad(loss, differentiable))
        input_gradients = [next(gradients) if x.requires_grad else None for x in leaves]
        ctx.save_for_backward(*input_gradients)
        return loss.detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        input_gradients = [None if x is None else x * grad_output for x in ctx.saved_tensors]
        return None, *input_gradients
