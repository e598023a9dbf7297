"""Two ways to keep fewer activations for the backward pass, by computing them again."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..network import Segmentor


@contextmanager
def saving_memory(enabled: bool = True) -> Iterator[None]:
    """Do not keep the result of a `BatchNorm` and ReLU, which follows from the norm's kept input.

    That is nearly half of a convolutional network's activations, for one cheap pass over each. It
    reads the autograd graph, so it also applies inside timm's trunks, once they are accelerated.
    """
    latest: dict[Any, Tensor] = {}  # a map's readers, and then its ReLU, ask for it in a row

    def pack(x: Tensor) -> Any:
        base = x if x._base is None else x._base
        activation: Any = base.grad_fn
        if activation is not None and activation.name() in ("ReluBackward0", "LeakyReluBackward1"):
            norm = activation.next_functions[0][0]
            if hasattr(norm, "recompute_output"):
                slope = getattr(activation, "_saved_negative_slope", 0.0)
                return norm, slope, (x.shape, x.stride(), x.storage_offset())
        return x.detach()

    def unpack(packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        norm, slope, layout = packed
        if norm not in latest:
            latest.clear()
            with torch.no_grad():
                x = norm.recompute_output(norm)
                latest[norm] = F.leaky_relu_(x, slope) if slope else x.relu_()
        return latest[norm].as_strided(*layout)

    if not enabled or torch.compiler.is_compiling():
        yield
        return
    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield


def checkpointed_parts(network: Segmentor) -> set[nn.Module]:
    """The backbone, the head, the scale fusion, and each block of the neck."""

    def blocks(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            yield from blocks(child) if isinstance(child, nn.ModuleList) else [child]

    parts = {network.backbone, network.sem_seg_head, network.scale_fusion, *blocks(network.neck)}
    return {part for part in parts if part is not None}


def recomputed(module: nn.Module, *inputs: Any) -> Any:
    """``module(*inputs)``, keeping only the inputs for the backward pass."""
    return checkpoint(
        module,
        *inputs,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), _buffers_unchanged(module)),
    )


@contextmanager
def _buffers_unchanged(module: nn.Module) -> Iterator[None]:
    """Let ``module`` update copies of its buffers, so that the second run does not count."""
    originals = [
        (owner, name, buffer)
        for owner in module.modules()
        for name, buffer in owner.named_buffers(recurse=False)
    ]
    for owner, name, buffer in originals:
        setattr(owner, name, buffer.clone())
    try:
        yield
    finally:
        for owner, name, buffer in originals:
            setattr(owner, name, buffer)
