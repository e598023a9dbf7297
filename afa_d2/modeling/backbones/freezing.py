"""``MODEL.BACKBONE.FREEZE_AT`` and ``FROZEN_BLOCKS`` for any trunk."""

from typing import TypeVar

import torch
from detectron2.modeling import Backbone
from torch import nn

from ...layers import BatchNorm

AnyBackbone = TypeVar("AnyBackbone", bound=Backbone)


def freeze_to_level(
    backbone: AnyBackbone, level: int, in_channels: int = 3, image_size: int = 64
) -> AnyBackbone:
    """Freeze the parameters and running statistics that the outputs up to ``level`` depend on.

    Args:
        backbone: modified in place, and returned. Its outputs are named ``level<n>``.
        level: as in Detectron2's ResNet, 0 freezes nothing, 1 the stem, 2 also the stage at stride
            4, and so on.
        in_channels, image_size: of a square image that ``backbone`` accepts.
    """
    if not level:
        return backbone
    parameters = [x for x in backbone.parameters() if x.requires_grad]
    backbone.eval()
    with torch.enable_grad():
        features = backbone(torch.zeros(1, in_channels, image_size, image_size))
        frozen_outputs = [
            x.sum() for name, x in features.items() if int(name.removeprefix("level")) <= level
        ]
    if not frozen_outputs:  # the stem's output is deeper than `level`
        frozen_outputs = [next(iter(features.values())).sum()]
    gradients = torch.autograd.grad(frozen_outputs, parameters, allow_unused=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.requires_grad_(gradient is None)
    _freeze_running_statistics(backbone)
    return backbone.train()


def list_blocks(trunk: nn.Module) -> list[nn.Module]:
    """Return the children with parameters of timm's ``blocks`` containers, or else of ``trunk``."""
    containers = [
        module for name, module in trunk.named_modules() if name.split(".")[-1] == "blocks"
    ]
    blocks = [block for container in containers or [trunk] for block in container.children()]
    return [block for block in blocks if list(block.parameters())]


def compute_parameter_depths(trunk: nn.Module) -> dict[nn.Parameter, int]:
    """Return each parameter's depth: 0 before the first block, and n from block n to the next."""
    block_depths = {
        parameter: depth
        for depth, block in enumerate(list_blocks(trunk), start=1)
        for parameter in block.parameters()
    }
    depths = {}
    depth = 0
    for parameter in trunk.parameters():
        depth = block_depths.get(parameter, depth)
        depths[parameter] = depth
    return depths


def freeze_blocks(trunk: nn.Module, block_count: int) -> None:
    """Freeze the parameters and running statistics of the first blocks and the layers before them.

    Args:
        trunk: a timm model, modified in place.
        block_count: the number of `list_blocks` to freeze; 0 freezes nothing.
    """
    if not block_count:
        return
    for parameter, depth in compute_parameter_depths(trunk).items():
        if depth <= block_count:
            parameter.requires_grad_(False)
    _freeze_running_statistics(trunk)


def _freeze_running_statistics(network: nn.Module) -> None:
    """Freeze each `BatchNorm` whose weight is frozen."""
    for module in network.modules():
        if isinstance(module, BatchNorm) and not module.weight.requires_grad:
            module.freeze()
