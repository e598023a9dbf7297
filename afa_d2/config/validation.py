"""Rejecting config values that are out of range or would have no effect."""

import math
from collections.abc import Collection
from typing import Any

import torch
from detectron2.config import CfgNode, get_cfg

from ..utils.constants import MAX_SIDE
from ..utils.errors import UserError
from .defaults import META_ARCHITECTURE, TIMM_BACKBONES
from .nodes import flatten_config

_MIN_POSITIVE = 1e-3
# The inclusive bounds of a key's value, or of each item of its list.
_RANGES: dict[str, tuple[float, float]] = {
    "DATALOADER.CLASS_UNIFORM.EXTRA_CLASSES": (0, 65534),
    "DATALOADER.CLASS_UNIFORM.FRACTION": (0, 1),
    "DATALOADER.CLASS_UNIFORM.TILE": (8, MAX_SIDE),
    "DATALOADER.DECODED_GB": (0, 1024),
    "DATALOADER.NUM_WORKERS": (0, 256),
    "DISTILL.MEGAPIXELS": (0, math.inf),
    "INPUT.COLOR_JITTER": (0, 1),
    "INPUT.CROP.SIZE": (_MIN_POSITIVE, MAX_SIDE),
    "INPUT.HUE_JITTER": (0, 0.5),
    "INPUT.MAX_SIZE_TEST": (1, math.inf),
    "INPUT.MAX_SIZE_TRAIN": (1, math.inf),
    "INPUT.MIN_SIZE_TEST": (0, MAX_SIDE),
    "INPUT.MIN_SIZE_TRAIN": (0, MAX_SIDE),
    "INPUT.ROTATION": (0, 180),
    "INPUT.ROTATION_STEP": (_MIN_POSITIVE, 180),
    "INPUT.SCALE_CHOICES": (_MIN_POSITIVE, 16),
    "INPUT.SCALE_RANGE": (_MIN_POSITIVE, 16),
    "MODEL.BACKBONE.FREEZE_AT": (0, 6),
    "MODEL.BACKBONE.FROZEN_BLOCKS": (0, math.inf),
    "MODEL.BACKBONE.WIDTH": (2, 512),
    "MODEL.BACKBONE.WINDOW": (64, 2048),
    "MODEL.LOSS.STRIDE": (1, 4),
    "MODEL.NECK.ATTENTION_WIDTH": (0, 4096),
    "MODEL.NECK.DROPOUT": (0, 0.99),
    "MODEL.NECK.WIDTHS": (1, 4096),
    "MODEL.PIXEL_MEAN": (-math.inf, math.inf),
    "MODEL.PIXEL_STD": (_MIN_POSITIVE, math.inf),
    "MODEL.SCALE_FUSION.TRAIN_SCALES": (_MIN_POSITIVE, 8),
    "MODEL.SCALE_FUSION.WIDTH": (0, 4096),
    "MODEL.SEM_SEG_HEAD.AUX_CONVS_DIM": (0, 4096),
    "MODEL.SEM_SEG_HEAD.CONVS_DIM": (0, 4096),
    "MODEL.SEM_SEG_HEAD.DROPOUT": (0, 0.99),
    "MODEL.SEM_SEG_HEAD.KERNEL_SIZE": (1, 31),
    "MODEL.SEM_SEG_HEAD.NUM_CLASSES": (0, 65535),
    "SEED": (-math.inf, 2**32 - 1),
    "SOLVER.ACCUMULATION_STEPS": (1, 4096),
    "SOLVER.IMS_PER_BATCH": (1, 4096),
    "SOLVER.LAYER_DECAY": (_MIN_POSITIVE, 1),
    "SOLVER.MAX_ITER": (1, math.inf),
    "SOLVER.MOMENTUM": (0, 0.9999),
    "TEST.MOST_IMAGES": (0, math.inf),
    "TEST.PERIODIC_SCALES": (_MIN_POSITIVE, 8),
    "TEST.PRECISE_BN.NUM_ITER": (1, 10_000),
    "TEST.SCALES": (_MIN_POSITIVE, 8),
    "TEST.SPOT_WINDOWS": (0, 4096),
}
_NON_NEGATIVE_PREFIXES = (
    "MODEL.LOSS.",
    "SOLVER.",
    "TEST.EVAL_PERIOD",
    "MODEL.SEM_SEG_HEAD.LOSS_WEIGHT",
)
_PAIR_LISTS = {
    "INPUT.RANGES": "a pair for each band, as in [[0, 4095]]",
    "SOLVER.MAX_ITER_ESTIMATES": "pairs of an iteration and a later one, as in [[3, 700]]",
}
_CHOICES = {
    "DATALOADER.WORKER_TYPE": ("auto", "thread", "process"),
    "INPUT.FIT": ("auto", "pad", "stretch"),
    "INPUT.FORMAT": ("RGB", "BGR"),
    "INPUT.MIN_SIZE_TRAIN_SAMPLING": ("choice", "range"),
    "MODEL.LOSS.AUXILIARY": ("bce", "ce", "main"),
    "MODEL.PRECISION": ("auto", "float32", "bfloat16", "float16"),
    "SOLVER.CLIP_GRADIENTS.CLIP_TYPE": ("value", "norm"),
    "SOLVER.WARMUP_METHOD": ("linear", "constant"),
}
# Prefixes of the Detectron2 keys that this project reads. Every other key must keep its default,
# so a key that a later Detectron2 adds cannot be silently ignored either.
_USED_PREFIXES = (
    *("VERSION", "OUTPUT_DIR", "SEED", "CUDNN_BENCHMARK", "GLOBAL.", "TEST.EVAL_PERIOD"),
    *("INPUT.CROP.", "INPUT.FORMAT", "INPUT.M", "INPUT.RANDOM_FLIP"),
    *("DATASETS.TRAIN", "DATASETS.TEST", "DATALOADER.NUM_WORKERS", "SOLVER."),
    *("MODEL.DEVICE", "MODEL.META_ARCHITECTURE", "MODEL.WEIGHTS", "MODEL.PIXEL_"),
    *("MODEL.BACKBONE.", "MODEL.SEM_SEG_HEAD.", "TEST.PRECISE_BN."),
    # Setting these to False describes the existing behavior.
    *("DATALOADER.ASPECT_RATIO_GROUPING", "DATALOADER.FILTER_EMPTY_ANNOTATIONS"),
)
# Unused keys, some of them under those prefixes, with their alternatives.
_ALTERNATIVES = {
    "DATALOADER.SAMPLER_TRAIN": "DATALOADER.CLASS_UNIFORM draws rare classes more often",
    "DATALOADER.REPEAT_THRESHOLD": "DATALOADER.CLASS_UNIFORM draws rare classes more often",
    "INPUT.MASK_FORMAT": "it is for instances",
    "MODEL.RESNETS.NORM": "MODEL.BACKBONE.NORM is the trunk's norm",
    "MODEL.SEM_SEG_HEAD.IN_FEATURES": "MODEL.SEM_SEG_HEAD.COMMON_STRIDE chooses the levels",
    "SOLVER.NUM_DECAYS": "use SOLVER.STEPS",
    "SOLVER.REFERENCE_WORLD_SIZE": "the recipe is the same on any number of GPUs",
    "SOLVER.RESCALE_INTERVAL": "the schedule always counts from iteration 0",
    "TEST.AUG.ENABLED": "use TEST.SCALES and TEST.FLIP",
}
# Keys that take effect only if another key's value satisfies a predicate.
_DEPENDENT_KEYS = {
    "DISTILL.MEGAPIXELS": ("DISTILL.TEACHER", lambda x: x),
    "DISTILL.TEACHER": ("MODEL.LOSS.TEACHER", lambda x: x > 0),
    "DISTILL.UNLABELLED": ("DISTILL.TEACHER", lambda x: x),
    "INPUT.CROP.SIZE": ("INPUT.CROP.ENABLED", lambda x: x),
    "INPUT.MAX_SIZE_TEST": ("INPUT.MIN_SIZE_TEST", lambda x: x > 0),
    "SOLVER.BASE_LR_END": ("SOLVER.LR_SCHEDULER_NAME", lambda x: x != "WarmupMultiStepLR"),
    "SOLVER.CLIP_GRADIENTS.CLIP_VALUE": ("SOLVER.CLIP_GRADIENTS.ENABLED", lambda x: x),
    "SOLVER.GAMMA": ("SOLVER.LR_SCHEDULER_NAME", lambda x: x != "WarmupPolyLR"),
    "SOLVER.NESTEROV": ("SOLVER.OPTIMIZER", lambda x: x == "SGD"),
    "SOLVER.POLY_LR_POWER": ("SOLVER.LR_SCHEDULER_NAME", lambda x: x != "WarmupMultiStepLR"),
    "SOLVER.STEPS": ("SOLVER.LR_SCHEDULER_NAME", lambda x: x != "WarmupPolyLR"),
}
_AFA_BACKBONES = (*TIMM_BACKBONES, "UNetEncoder", "BPNetStem")


def check_values(
    cfg: CfgNode, explicit_keys: Collection[str] = (), check_all: bool = False
) -> None:
    """Raise `UserError` for the first invalid or ineffective value.

    Args:
        cfg: the merged config.
        explicit_keys: those that the user has just set.
        check_all: check the ranges of all keys, not only of ``explicit_keys``.
    """
    values = flatten_config(cfg)
    for key in values if check_all else explicit_keys:
        _check_value(key, values[key])
    _check_device(cfg.MODEL.DEVICE)
    if cfg.MODEL.META_ARCHITECTURE != META_ARCHITECTURE:
        return
    check_unused_keys(cfg)
    if cfg.MODEL.COMPILE and cfg.MODEL.ACTIVATION_CHECKPOINTING:
        raise UserError(
            "MODEL.COMPILE and MODEL.ACTIVATION_CHECKPOINTING are both True, and do not combine. "
            "Choose one."
        )
    for key, (other_key, enables) in _DEPENDENT_KEYS.items():
        is_neutral = values[key] in (False, 0, (), "", 100_000)
        if key in explicit_keys and not is_neutral and not enables(values[other_key]):
            raise UserError(
                f"{key} does nothing while {other_key} is {values[other_key]}. Set that too."
            )


def find_unused_keys(cfg: CfgNode) -> list[str]:
    """Return the Detectron2 keys that differ from their defaults although nothing reads them."""
    model_prefixes: tuple[str, ...] = ()
    if cfg.MODEL.META_ARCHITECTURE != META_ARCHITECTURE:
        model_prefixes = ("MODEL.",)
    elif not cfg.MODEL.BACKBONE.NAME.startswith(_AFA_BACKBONES):
        model_prefixes = ("MODEL.RESNETS.", "MODEL.FPN.")
    elif cfg.MODEL.BACKBONE.NAME == "build_afa_pyramid_backbone":
        model_prefixes = ("MODEL.FPN.OUT_CHANNELS",)
    values = flatten_config(cfg)
    return [
        key
        for key, default in flatten_config(get_cfg()).items()
        if not key.startswith(model_prefixes)
        and (key in _ALTERNATIVES or not key.startswith(_USED_PREFIXES))
        and _convert_tuples(values[key]) != _convert_tuples(default)
    ]


def check_unused_keys(cfg: CfgNode) -> None:
    for key in find_unused_keys(cfg):
        alternative = f": {_ALTERNATIVES[key]}" if key in _ALTERNATIVES else ""
        raise UserError(f"{key} would have no effect here{alternative}. Leave it at its default.")


def _convert_tuples(value: Any) -> Any:
    return list(map(_convert_tuples, value)) if isinstance(value, list | tuple) else value


def _check_value(key: str, value: Any) -> None:
    if key in _CHOICES and value not in _CHOICES[key]:
        raise UserError(f"{key} is {value!r}; set it to one of {', '.join(_CHOICES[key])}.")
    if key in _PAIR_LISTS:
        if not all(map(_is_ascending_pair, value)):
            raise UserError(f"{key} is {value}; it takes {_PAIR_LISTS[key]}.")
        return
    is_numeric = isinstance(value, int | float | list | tuple)
    if key not in _RANGES and not (is_numeric and key.startswith(_NON_NEGATIVE_PREFIXES)):
        return
    low, high = _RANGES.get(key, (0, math.inf))
    for number in value if isinstance(value, list | tuple) else [value]:
        if not (isinstance(number, int | float) and low <= number <= high):
            lower_bound = "positive numbers" if low == _MIN_POSITIVE else f"numbers from {low}"
            upper_bound = f" up to {high}" if high < math.inf else ""
            raise UserError(f"{key} is {value}; it takes {lower_bound}{upper_bound}.")


def _is_ascending_pair(pair: Any) -> bool:
    is_pair = isinstance(pair, list | tuple) and len(pair) == 2
    return is_pair and all(isinstance(x, int | float) for x in pair) and pair[0] < pair[1]


def _check_device(name: str) -> None:
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise UserError(f"MODEL.DEVICE is {name!r}; set it to cpu, cuda or cuda:0.") from error
    backend = getattr(torch, device.type, None)
    device_count = backend.device_count() if hasattr(backend, "device_count") else 0  # type: ignore[union-attr]
    if device.type not in ("cpu", "meta") and (device.index or 0) >= device_count:
        raise UserError(
            f"MODEL.DEVICE is {name}, but PyTorch sees {device_count} such devices here. Pass "
            "MODEL.DEVICE cpu, or install its CUDA build: `make setup BUILD=cuda`."
        )
