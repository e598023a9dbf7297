"""Giving a network's modules faster forms, in a view that holds no tensor of its own."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from ...layers import BatchNorm, ConvNormAct, LearnedUpsample
from ...layers.attention import GlobalPools, SpatialScore
from ...layers.conv import ConvOfPair
from ...layers.fusion import Gate
from ..backbones import TimmBackbone
from ..heads import OCRHead
from ..network import Segmentor
from . import activation_checkpointing, chunking, conv_bn_fusion, depthwise, kernels

Network = TypeVar("Network", bound=nn.Module)
_Forms = dict[type, Callable[..., Any]]

# By exact type, since a subclass may compute something else. Each takes the module first.
_ALWAYS: _Forms = {
    GlobalPools: kernels.pools_by_rows,
    LearnedUpsample: kernels.upsample_by_phases,
}
_IN_TRAINING: _Forms = _ALWAYS | {
    BatchNorm: kernels.recomputable_norm,
    ConvOfPair: kernels.conv_of_pair,
    Gate: kernels.lean_gate,
}
_IN_PREDICTION: _Forms = _ALWAYS | {Gate: chunking.gate, OCRHead: chunking.ocr_head}


def accelerate(network: Network, fast: bool = True, checkpointing: bool = False) -> Network:
    """``network``, computing the same in less time and memory, for its present mode.

    For prediction (evaluation mode, no gradients), norms are folded into convolutions and wide maps
    are computed in strips. For training, less is kept for the backward pass.

    The result reads the weights of ``network`` whenever it runs, and takes milliseconds to make, so
    make one for each call. A module with hooks, and anything being compiled, is left as it is.

    Args:
        fast: false leaves only the checkpointing.
        checkpointing: keep only the inputs of a `Segmentor`'s parts, and compute the rest again.
    """
    global_hooks = nn.modules.module._global_forward_hooks
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or global_hooks:
        return network
    is_predicting = not (network.training or torch.is_grad_enabled())
    forms = {} if not fast else _IN_PREDICTION if is_predicting else _IN_TRAINING
    parts: set[nn.Module] = set()
    if checkpointing and torch.is_grad_enabled() and isinstance(network, Segmentor):
        parts = activation_checkpointing.checkpointed_parts(network)
    replaced: dict[nn.Module, Callable[..., Any]] = {}

    def view(module: nn.Module) -> tuple[nn.Module, bool]:
        """Also whether nothing in it is watched, or in prediction in training mode."""
        if _is_watched(module):
            return module, False
        if fast and is_predicting:
            pairs = [(module.conv, module.norm)] if isinstance(module, ConvNormAct) else []
            if isinstance(module, TimmBackbone):
                pairs = conv_bn_fusion.pairs_in(module.trunk)
            for conv, norm in pairs:
                if conv_bn_fusion.can_fold(conv, norm) and not (
                    _is_watched(conv) or _is_watched(norm)
                ):
                    replaced.update(
                        {conv: partial(conv_bn_fusion.folded, conv, norm), norm: lambda x: x}
                    )
        children, is_free = dict(module._modules), not (is_predicting and module.training)
        for name, child in children.items():
            if child is not None:
                children[name], is_child_free = view(child)
                is_free &= is_child_free
        twin = module if children == module._modules else _with(module, _modules=children)
        if module in replaced:
            twin = _with(twin, forward=replaced[module])
        elif is_free and type(module) in forms:
            twin = _with(twin, forward=partial(forms[type(module)], twin))
        elif fast and not is_predicting and depthwise.has_slow_gradient(module):
            twin = _with(twin, forward=partial(depthwise.depthwise, twin))
        elif is_free and fast and is_predicting and isinstance(module, SpatialScore):
            layers: Any = children["layers"]
            in_strips = _with(layers, forward=partial(chunking.score_layers, layers, module.width))
            twin = _with(twin, _modules=children | {"layers": in_strips})
        if module in parts:
            twin = _with(twin, forward=partial(activation_checkpointing.recomputed, twin))
        return twin, is_free

    return view(network)[0]  # type: ignore[return-value]


def _is_watched(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module._compiled_call_impl
        or "forward" in module.__dict__
    )


def _with(module: nn.Module, **attributes: Any) -> nn.Module:
    """A shallow copy, which shares the module's parameters and buffers."""
    twin = object.__new__(type(module))
    twin.__dict__.update(module.__dict__, **attributes)
    return twin
