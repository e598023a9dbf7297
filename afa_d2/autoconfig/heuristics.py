"""Heuristics from dataset statistics to config overrides. None identifies a dataset by name."""

import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils import comm

from ..data import Record
from ..inference.rasters import open_as_raster
from ..utils.constants import MAX_SIDE
from .dataset_statistics import DatasetStatistics, compute_dataset_statistics
from .time_budget import EVALUATION_COUNT, MAX_SUBSET_CROPS, compute_warmup_iterations

# Images whose classes are thinner than this many pixels are upsampled by this factor.
_MIN_THICKNESS = 16
_UPSAMPLING_FACTOR = 1.25
# Others are downsampled to this thickness, but not below this shorter side.
_TARGET_THICKNESS = 11
_MIN_SHORTER_SIDE = 384
# Downsampling loses texture, which thickness does not measure, so it must save 3/4 of the pixels.
_MAX_DOWNSAMPLING_FACTOR = 0.5
# An image that would remain larger than this is taken for an orthomosaic.
_MAX_NATURAL_IMAGE_SIDE = 2048
_MIN_IMAGES_FOR_ROTATION = 12
_CROP_MULTIPLE = 32
_UNFROZEN_BLOCK_COUNT = 4
_MIN_MINUTES_TO_UNFREEZE = 8
_MIN_ITERATIONS_TO_UNFREEZE = 400
_STUDENT_ITERATIONS_PER_MINUTE = 200
# The teacher's outputs are cached if that costs at most this fraction of predicting the crops.
_MAX_CACHING_COST = 1 / 3
# Below this fraction of the pixels, a class's weight is the square root of its relative rarity.
_RARE_CLASS_FRACTION = 0.2
_MAX_CLASS_WEIGHT = 20


class Choice(NamedTuple):
    rationale: str
    overrides: dict[str, Any]


class StudentSpec(NamedTuple):
    teacher_cfg: CfgNode
    relative_resolution: float


def choose_data_settings(
    cfg: CfgNode,
    records: Sequence[Record],
    class_pixel_counts: np.ndarray,
    student: StudentSpec | None = None,
) -> list[Choice]:
    """Choose the resolution, the batch, the augmentation and the class weights, on every rank.

    Args:
        cfg: the recipe.
        records: the training images.
        class_pixel_counts: (K,), over those images.
        student: given for distillation.
    """
    statistics = compute_dataset_statistics(records)
    is_raster = "box" in records[0] or open_as_raster(Path(records[0]["file_name"])) is not None
    if student:
        scale, resolution = _choose_student_resolution(cfg, statistics, student)
    else:
        scale, resolution = _choose_resolution(cfg, statistics, is_raster)
    choices = [resolution]
    if student and (ranges := student.teacher_cfg.INPUT.RANGES):
        choices.append(Choice("Bands: in the teacher's ranges.", {"INPUT.RANGES": ranges}))
    if statistics.thickness is None:
        rationale = "Loss: no RMI, since it would learn the shapes of the scribbles."
        choices.append(Choice(rationale, {"MODEL.LOSS.RMI": 0.0}))
    return [
        *choices,
        _choose_batch(cfg, statistics, scale),
        _choose_flip(statistics),
        _choose_rotation(statistics, is_raster),
        _choose_class_weights(records[0]["label_space"].names, class_pixel_counts),
    ]


def choose_frozen_blocks(cfg: CfgNode, minutes: float | None) -> Choice:
    """Unfreeze the last blocks of the hybrid recipe's transformer in a long run.

    Args:
        cfg: the recipe.
        minutes: the time budget, or None if ``SOLVER.MAX_ITER`` sets the length.
    """
    if minutes is None:
        is_short = cfg.SOLVER.MAX_ITER < _MIN_ITERATIONS_TO_UNFREEZE
    else:
        is_short = minutes < _MIN_MINUTES_TO_UNFREEZE
    if is_short:
        return Choice("Transformer: frozen, since a short run gains more from more iterations.", {})
    frozen_count = max(cfg.MODEL.BACKBONE.FROZEN_BLOCKS - _UNFROZEN_BLOCK_COUNT, 0)
    return Choice(
        f"Transformer: its last {_UNFROZEN_BLOCK_COUNT} blocks are trained, since the run is long.",
        {"MODEL.BACKBONE.FROZEN_BLOCKS": frozen_count},
    )


def choose_teacher_caching(cfg: CfgNode, minutes: float | None) -> Choice:
    """Set the dataset size up to which the teacher's outputs are cached.

    Args:
        cfg, minutes: as for `choose_frozen_blocks`.
    """
    if cfg.MODEL.DEVICE.startswith("cuda"):
        return Choice("Teacher: predicts half of the crops, since there is a GPU.", {})
    max_iter = cfg.SOLVER.MAX_ITER if minutes is None else _STUDENT_ITERATIONS_PER_MINUTE * minutes
    crop_count = max_iter * cfg.SOLVER.IMS_PER_BATCH / 2
    megapixels = round(_MAX_CACHING_COST * crop_count * math.prod(cfg.INPUT.CROP.SIZE) / 1e6, 1)
    return Choice(
        f"Teacher: predicts each image once if they total at most {megapixels:g} megapixels, which "
        "leaves time for more iterations, and otherwise half of the crops.",
        {"DISTILL.MEGAPIXELS": megapixels},
    )


def choose_fixed_schedule(cfg: CfgNode, explicit_keys: Collection[str]) -> Choice:
    """Choose the warmup and the subset evaluation for an explicit ``SOLVER.MAX_ITER``.

    Args:
        cfg: the recipe.
        explicit_keys: those that the user has set.
    """
    max_iter = cfg.SOLVER.MAX_ITER
    overrides = {"SOLVER.WARMUP_ITERS": compute_warmup_iterations(max_iter)}
    if "TEST.EVAL_PERIOD" not in explicit_keys and max_iter >= 10 * EVALUATION_COUNT:
        overrides["TEST.SPOT_WINDOWS"] = min(math.ceil(max_iter / 25), MAX_SUBSET_CROPS)
    return Choice(f"Iterations: {max_iter}, as given.", overrides)


def _choose_resolution(
    cfg: CfgNode, statistics: DatasetStatistics, is_raster: bool
) -> tuple[float, Choice]:
    """Also return the scale at which a median image is processed."""
    shorter_side, longer_side = statistics.size
    if statistics.thickness is None:
        return 1.0, Choice("Resolution: unchanged, since scribbles do not show object sizes.", {})
    thickness = statistics.thickness * shorter_side
    is_oriented = statistics.vertical_cue is not None
    evidence = f"the classes are about {thickness:.0f} pixels thick"
    min_scale = max(_TARGET_THICKNESS / thickness, _MIN_SHORTER_SIDE / shorter_side)
    # Cameras do not take square pictures, but orthomosaics are cut into square tiles.
    is_tile = shorter_side == longer_side or min_scale * longer_side > _MAX_NATURAL_IMAGE_SIDE
    if thickness < _MIN_THICKNESS:
        scale = _UPSAMPLING_FACTOR
        description = f"upsampled {scale:g} times, since {evidence}"
    elif min_scale > _MAX_DOWNSAMPLING_FACTOR:
        scale = 1.0
        description = f"unchanged, since {evidence}"
    elif is_raster or (is_tile and not is_oriented):
        scale = 1.0
        description = "unchanged, since these are orthomosaics or their tiles"
    else:
        scale = min_scale
        description = f"downsampled {1 / scale:.1f} times, since {evidence}"
    if is_raster or (scale >= 1 and not is_oriented):  # pixels have a physical size
        return scale, Choice(f"Resolution: {description}.", _get_scale_overrides(cfg, scale))
    min_size = min(round(scale * shorter_side), _MAX_NATURAL_IMAGE_SIDE)
    max_size = 2 * round(min_size * longer_side / shorter_side)
    rationale = f"Resolution: {description}. Each image is resized to a shorter side of {min_size}."
    return min_size / shorter_side, Choice(rationale, _get_size_overrides(min_size, max_size))


def _choose_student_resolution(
    cfg: CfgNode, statistics: DatasetStatistics, student: StudentSpec
) -> tuple[float, Choice]:
    """The teacher may be run on the student's crops, so they stay close to its training scale."""
    teacher_cfg = student.teacher_cfg
    if teacher_size := teacher_cfg.INPUT.MIN_SIZE_TEST:
        # A multiple of the stride needs no padding.
        multiples = round(student.relative_resolution * teacher_size / _CROP_MULTIPLE)
        min_size = max(multiples, 2) * _CROP_MULTIPLE
        max_size = round(teacher_cfg.INPUT.MAX_SIZE_TEST * min_size / teacher_size)
        rationale = f"Resolution: a shorter side of {min_size}; the teacher's is {teacher_size}."
        return min_size / statistics.size[0], Choice(
            rationale, _get_size_overrides(min_size, max_size)
        )
    keeps_scale = student.relative_resolution >= 1 and len(teacher_cfg.TEST.SCALES) == 1
    scale = teacher_cfg.TEST.SCALES[0] if keeps_scale else 1.0
    rationale = f"Resolution: {scale:g} times that of the images."
    return scale, Choice(rationale, _get_scale_overrides(cfg, scale))


def _get_scale_overrides(cfg: CfgNode, scale: float) -> dict[str, Any]:
    if scale == 1:
        return {}
    return {
        "INPUT.SCALE_RANGE": [scale * x for x in cfg.INPUT.SCALE_RANGE],
        "TEST.SCALES": [scale * x for x in cfg.TEST.SCALES],
    }


def _get_size_overrides(min_size: int, max_size: int) -> dict[str, Any]:
    return {
        "INPUT.MIN_SIZE_TRAIN": (min_size,),
        "INPUT.MAX_SIZE_TRAIN": max_size,
        "INPUT.MIN_SIZE_TEST": min_size,
        "INPUT.MAX_SIZE_TEST": max_size,
    }


def _choose_batch(cfg: CfgNode, statistics: DatasetStatistics, scale: float) -> Choice:
    shorter_side = statistics.size[0]
    padded_side = math.ceil(scale * shorter_side / _CROP_MULTIPLE) * _CROP_MULTIPLE
    default_size = cfg.INPUT.CROP.SIZE[0]
    crop_size = min(default_size, max(padded_side, 2 * _CROP_MULTIPLE))
    batch_factor = min(round(default_size / crop_size), 4) * comm.get_world_size()
    batch_size = cfg.SOLVER.IMS_PER_BATCH * batch_factor
    # Class-uniform sampling uses complete tiles of the files, which are about half a crop.
    tile_size = max(min(round(crop_size / 2 / scale), shorter_side), 8)
    overrides = {
        "INPUT.CROP.SIZE": [crop_size, crop_size],
        "SOLVER.IMS_PER_BATCH": batch_size,
        "DATALOADER.CLASS_UNIFORM.TILE": min(tile_size, MAX_SIDE),
    }
    is_reduced = crop_size < default_size
    reason = "the images are no larger" if is_reduced else "small batches converge soonest"
    return Choice(
        f"Batch: {batch_size} crops of {crop_size}×{crop_size}, since {reason}.", overrides
    )


def _choose_flip(statistics: DatasetStatistics) -> Choice:
    if statistics.lateral_pair is None:
        return Choice("Horizontal flip: yes, since no two classes differ only by their side.", {})
    left, right = statistics.lateral_pair
    return Choice(
        f"Horizontal flip: no, since {left} is always on the left and {right} on the right.",
        {"INPUT.RANDOM_FLIP": "none", "TEST.FLIP": False},
    )


def _choose_rotation(statistics: DatasetStatistics, is_raster: bool) -> Choice:
    if statistics.vertical_cue and not is_raster:
        reason = f"the position of {statistics.vertical_cue} shows that the images are upright"
    elif statistics.lateral_pair:
        reason = "left and right classes differ"
    elif statistics.image_count < _MIN_IMAGES_FOR_ROTATION and not is_raster:
        reason = f"{statistics.image_count} images are too few to show rotation invariance"
    else:
        return Choice(
            "Rotation by 90°: yes, since neither classes nor brightness show an orientation.",
            {"INPUT.ROTATION": 180, "INPUT.ROTATION_STEP": 90.0},
        )
    return Choice(f"Rotation by 90°: no, since {reason}.", {})


def _choose_class_weights(names: Sequence[str], pixel_counts: np.ndarray) -> Choice:
    nonzero_counts = np.where(pixel_counts > 0, pixel_counts, np.inf)
    rarity = _RARE_CLASS_FRACTION * pixel_counts.sum() / nonzero_counts
    weights = np.sqrt(rarity).clip(1, _MAX_CLASS_WEIGHT).round(1)
    if weights.max() == 1:
        return Choice("Class weights: none, since no class is rare.", {})
    return Choice(
        f"Class weights: up to {weights.max():g}, for {names[weights.argmax()]}, since a short run "
        "would not learn rare classes otherwise.",
        {"MODEL.LOSS.CLASS_WEIGHTS": weights.tolist()},
    )
