"""The input preprocessing keys that a config may leave to its checkpoint, data or trunk."""

from collections.abc import Collection, Sequence
from itertools import cycle, islice

import timm
from detectron2.config import CfgNode

from ..config.migration import migrate_config
from ..utils.errors import UserError
from .backbones import uses_timm

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


def resolve_preprocessing(
    cfg: CfgNode,
    trained_cfg: CfgNode | None = None,
    dataset_ranges: Sequence[Sequence[float]] | None = None,
    explicit_keys: Collection[str] | None = None,
) -> CfgNode:
    """Return a copy with ``INPUT.FIT``, ``INPUT.RANGES`` and the pixel statistics decided.

    The config's own values take precedence, then the dataset's, the checkpoint's and the trunk's.

    Args:
        cfg: the user's settings.
        trained_cfg: the config stored with the weights, if any.
        dataset_ranges: for a new run, each band's measured [low, high]; empty for 8-bit images.
        explicit_keys: if given, other statistics that equal the trunk's count as unset, since
            `get_config` fills those in when it has no checkpoint.
    """
    cfg = migrate_config(cfg)
    if cfg.INPUT.FIT == "auto":
        is_stretched = trained_cfg is not None and trained_cfg.INPUT.FIT == "stretch"
        cfg.INPUT.FIT = "stretch" if is_stretched else "pad"
    trained_ranges = trained_cfg.INPUT.RANGES if trained_cfg else ()
    if not cfg.INPUT.RANGES:
        ranges = trained_ranges if dataset_ranges is None else dataset_ranges
        cfg.INPUT.RANGES = [list(pair) for pair in ranges]
    channel_count = len(cfg.INPUT.RANGES) or 3
    for key, trunk_values in _get_trunk_statistics(cfg).items():
        values = cfg.MODEL[key] or trunk_values
        may_be_default = explicit_keys is not None and f"MODEL.{key}" not in explicit_keys
        is_default = may_be_default and values == _repeat_values(trunk_values, len(values))
        if trained_cfg and (is_default or not cfg.MODEL[key]):
            values = trained_cfg.MODEL[key] or trunk_values
        if dataset_ranges is None and len(values) not in (3, channel_count, len(trained_ranges)):
            raise UserError(
                f"MODEL.{key} has {len(values)} values, but the model has {channel_count} input "
                "channels. Give one number for each channel, or none. For other than three "
                "channels, set INPUT.RANGES too, or use the config.yaml stored with the weights."
            )
        cfg.MODEL[key] = _repeat_values(values, channel_count)
    return cfg


def _get_trunk_statistics(cfg: CfgNode) -> dict[str, list[float]]:
    """Return the pretraining's PIXEL_MEAN and PIXEL_STD, in 0-255 and ``INPUT.FORMAT``'s order."""
    mean, std = _IMAGENET_MEAN, _IMAGENET_STD
    trunk = cfg.MODEL.BACKBONE.TRUNK
    if uses_timm(cfg) and timm.is_model(trunk):
        has_pretrained_tag = trunk in timm.list_pretrained(trunk)
        name = trunk if has_pretrained_tag else trunk.partition(".")[0]
        if pretrained_cfg := timm.models.get_pretrained_cfg(name):
            mean, std = pretrained_cfg.mean, pretrained_cfg.std  # type: ignore[assignment]
    step = -1 if cfg.INPUT.FORMAT == "BGR" else 1
    return {
        "PIXEL_MEAN": [round(255 * x, 4) for x in mean[::step]],
        "PIXEL_STD": [round(255 * x, 4) for x in std[::step]],
    }


def _repeat_values(values: Sequence[float], channel_count: int) -> list[float]:
    """Cycle over the channels, as timm does with the first convolution's weights."""
    return list(islice(cycle(values), channel_count))
