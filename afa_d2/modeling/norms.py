"""Normalization layers by their Detectron2 names."""

import math

from detectron2.config import CfgNode
from torch import nn

from ..layers import BatchNorm, Norm
from .options import select_option


def get_norm(key: str, name: str) -> Norm:
    """Return the factory of a normalization layer.

    The three batch norms have the same state dict keys, so their weights are interchangeable.

    Args:
        key: the config key that holds ``name``, for the error message.
        name: "SyncBN", "BN", "FrozenBN" or "GN".
    """
    norms: dict[str, Norm] = {
        "SyncBN": BatchNorm,
        "BN": _build_local_batch_norm,
        "FrozenBN": _build_frozen_batch_norm,
        "GN": _build_group_norm,
    }
    return select_option(key, name, norms)


def get_head_norm(cfg: CfgNode) -> Norm:
    """Return the factory that ``MODEL.SEM_SEG_HEAD.NORM`` names."""
    return get_norm("MODEL.SEM_SEG_HEAD.NORM", cfg.MODEL.SEM_SEG_HEAD.NORM)


def _build_local_batch_norm(channels: int) -> nn.Module:
    norm = BatchNorm(channels)
    norm.is_synchronized = False
    return norm


def _build_frozen_batch_norm(channels: int) -> nn.Module:
    return BatchNorm(channels).freeze()


def _build_group_norm(channels: int) -> nn.Module:
    """Return a group norm of up to 32 groups, each with at least two channels."""
    group_count = math.gcd(32, channels // 2) if channels % 2 == 0 else 1
    return nn.GroupNorm(group_count, channels)
