"""Applying a batch norm to a convolution's weights instead of to its much larger output."""

from collections import Counter
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx, nn

from ...layers import BatchNorm

# On a GPU below this size of input, the norm's one launch is quicker than the folding's six.
_LEAST_GPU_ELEMENTS = 1 << 23

_pair_names: WeakKeyDictionary[nn.Module, list[tuple[str, str]]] = WeakKeyDictionary()


def can_fold(conv: nn.Module | None, norm: nn.Module | None) -> bool:
    return type(conv) is nn.Conv2d and type(norm) is BatchNorm and not norm.training


def folded(conv: Any, norm: Any, x: Tensor) -> Tensor:
    """``norm(conv(x))``, from the weights as they are now."""
    if not x.is_cpu and x.numel() < _LEAST_GPU_ELEMENTS:
        return norm(conv(x))
    inverse_std = torch.rsqrt(norm.running_var + norm.eps)
    shift = -norm.running_mean if conv.bias is None else conv.bias - norm.running_mean
    weight = conv.weight * (norm.weight * inverse_std)[:, None, None, None]
    return conv._conv_forward(x, weight, shift * inverse_std * norm.weight + norm.bias)


def pairs_in(trunk: nn.Module) -> list[tuple[Any, Any]]:
    """Each norm that is the only reader of a convolution, as the trunk's graph shows."""
    if trunk not in _pair_names:
        _pair_names[trunk] = _trace_pairs(trunk)

    def find(name: str) -> Any:
        module: Any = trunk
        for part in name.split("."):
            module = None if module is None else module._modules.get(part)
        return module

    return [(find(conv), find(norm)) for conv, norm in _pair_names[trunk]]


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return isinstance(module, BatchNorm) or super().is_leaf_module(module, name)

    def call_module(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        # Past the module's hooks, which are not meant to see the tracer's stand-ins.
        return super().call_module(module, module.forward, args, kwargs)


def _trace_pairs(trunk: nn.Module) -> list[tuple[str, str]]:
    try:
        graph = _Tracer().trace(trunk)
    except Exception:  # tracing fails in many ways; the trunk is as right unfolded
        return []
    calls = {node: node.target for node in graph.nodes if node.op == "call_module"}
    uses = Counter(calls.values())
    readers = {name: calls.get(*node.users) for node, name in calls.items() if len(node.users) == 1}
    return [
        (first, second)
        for first, second in readers.items()
        if second and uses[first] == uses[second] == 1
        if isinstance(trunk.get_submodule(second), BatchNorm)
    ]
