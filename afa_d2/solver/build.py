"""Building the optimizer and its parameter groups."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode
from detectron2.solver import get_default_optimizer_params
from detectron2.solver.build import maybe_add_gradient_clipping
from torch import nn

from ..modeling.backbones import HybridBackbone, TimmBackbone
from ..modeling.backbones.freezing import compute_parameter_depths
from ..utils.errors import UserError
from .muon import Muon, select_muon_parameters


class _GroupKey(NamedTuple):
    """Groups are sorted by this key, and checkpoints store the optimizer state in that order."""

    lr_factor: float
    weight_decay: float
    is_orthogonal: bool


def build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    """Build SGD, AdamW or Muon. Each is fused, so that float16 needs no host synchronization.

    Args:
        cfg: its ``SOLVER`` keys configure the optimizer.
        model: its trainable parameters are optimized.
    """
    solver = cfg.SOLVER
    groups = _build_parameter_groups(solver, model)
    optimizer: torch.optim.Optimizer
    if solver.OPTIMIZER == "SGD":
        optimizer = torch.optim.SGD(
            groups, momentum=solver.MOMENTUM, nesterov=solver.NESTEROV, fused=True
        )
        # Fused SGD leaves these uninitialized if its first step overflows, as float16's often does.
        for parameter in model.parameters():
            if parameter.requires_grad and solver.MOMENTUM:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    elif solver.OPTIMIZER in ("AdamW", "Muon"):
        optimizer_class = Muon if solver.OPTIMIZER == "Muon" else torch.optim.AdamW
        optimizer = optimizer_class(groups, betas=(solver.MOMENTUM, 0.999), fused=True)
    else:
        raise UserError(f"SOLVER.OPTIMIZER is {solver.OPTIMIZER!r}; set it to SGD, AdamW or Muon.")
    return maybe_add_gradient_clipping(cfg, optimizer)


def _build_parameter_groups(solver: CfgNode, model: nn.Module) -> list[dict[str, Any]]:
    """Detectron2 0.6 makes a group of each tensor, which would be updated one at a time."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    backbone_factors = _compute_backbone_lr_factors(solver, model)
    orthogonal = select_muon_parameters(model) if solver.OPTIMIZER == "Muon" else set()
    parameters_by_key: dict[_GroupKey, list[nn.Parameter]] = defaultdict(list)
    for group in get_default_optimizer_params(
        model,
        base_lr=1.0,
        weight_decay=solver.WEIGHT_DECAY,
        weight_decay_norm=solver.WEIGHT_DECAY_NORM,
        bias_lr_factor=solver.BIAS_LR_FACTOR,
        weight_decay_bias=solver.WEIGHT_DECAY_BIAS,
    ):
        for parameter in group["params"]:
            lr_factor = group["lr"] * backbone_factors.get(parameter, 1)
            key = _GroupKey(lr_factor, group["weight_decay"], parameter in orthogonal)
            parameters_by_key[key].append(parameter)
    return [
        {
            "params": sorted(parameters, key=names.__getitem__),
            "lr": solver.BASE_LR * key.lr_factor,
            "weight_decay": key.weight_decay,
            **({"orthogonal": True} if key.is_orthogonal else {}),
        }
        for key, parameters in sorted(parameters_by_key.items())
    ]


def _compute_backbone_lr_factors(solver: CfgNode, model: nn.Module) -> dict[nn.Parameter, float]:
    parameters = (x for name, x in model.named_parameters() if name.startswith("backbone."))
    factors = dict.fromkeys(parameters, solver.BACKBONE_LR_FACTOR)
    backbone = next((x for x in model.modules() if isinstance(x, TimmBackbone)), None)
    if backbone:
        depths = compute_parameter_depths(backbone.trunk)
        max_depth = max(depths.values(), default=0)
        for parameter, depth in depths.items():
            factors[parameter] *= solver.LAYER_DECAY ** (max_depth - depth)
    if isinstance(backbone, HybridBackbone):
        factors |= dict.fromkeys(backbone.detail.parameters(), solver.DETAIL_LR_FACTOR)
    return factors
