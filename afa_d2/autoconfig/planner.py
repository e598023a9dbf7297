"""Selecting a recipe for a dataset directory, and applying the heuristics to it."""

from collections.abc import Callable, Collection

from detectron2.config import CfgNode

from ..checkpoint.format import Checkpoint
from ..config.nodes import copy_config
from ..data import load_records
from ..data.validation import check_datasets
from ..distillation.teacher import read_teacher
from ..modeling.backbones.build import is_plain_transformer
from . import heuristics

HYBRID_RECIPE = "folder/hybrid.yaml"
STUDENT_RECIPE = "folder/student_{}.yaml"
_GPU_RECIPE = "folder/hybrid_gpu.yaml"
_CONVOLUTIONAL_RECIPE = "folder/convolutional.yaml"
# Each student size's resolution, relative to the teacher's.
STUDENT_RESOLUTIONS = {"small": 0.85, "large": 1.2}


def configure_for_dataset(
    settings: CfgNode,
    explicit_keys: Collection[str],
    load_recipe: Callable[[str], CfgNode],
    checkpoint: Checkpoint | None,
    student_size: str,
    minutes: float | None,
) -> tuple[CfgNode, list[str]]:
    """Return the config for ``DATASETS.FOLDER``, and a sentence of rationale for each choice.

    Args:
        settings: the user's overrides, on any recipe.
        explicit_keys: the keys of those overrides, which no heuristic changes.
        load_recipe: returns a packaged config with the overrides applied.
        checkpoint: the weights to fine-tune, if any.
        student_size: used if ``DISTILL.TEACHER`` is set.
        minutes: the time budget, or None if ``SOLVER.MAX_ITER`` sets the length.
    """
    teacher = read_teacher(settings.DISTILL.TEACHER) if settings.DISTILL.TEACHER else None
    has_explicit_trunk = "MODEL.BACKBONE.TRUNK" in explicit_keys
    is_model_fixed = bool(teacher or checkpoint or has_explicit_trunk)
    student = None
    if teacher:
        recipe = STUDENT_RECIPE.format(student_size)
        reason = f"the {student_size} student of {teacher.path}"
        student = heuristics.StudentSpec(teacher.config(), STUDENT_RESOLUTIONS[student_size])
    else:
        recipe, reason = _select_recipe(settings, checkpoint, has_explicit_trunk)
    cfg = load_recipe(recipe)

    train_name = cfg.DATASETS.TRAIN[0]
    scans = check_datasets([*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST])
    records = load_records(train_name)
    band_count = len(records[0].get("ranges", ()))
    if band_count not in (0, 1, 3) and not is_model_fixed and recipe != _CONVOLUTIONAL_RECIPE:
        recipe = _CONVOLUTIONAL_RECIPE
        reason = f"since the frozen transformer was not pretrained on {band_count} bands"
        cfg = load_recipe(recipe)

    class_pixel_counts = scans[train_name][:, : cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES].sum(0)
    choices = [
        heuristics.Choice(f"Model: {cfg.MODEL.BACKBONE.TRUNK} ({recipe}), {reason}.", {}),
        *heuristics.choose_data_settings(cfg, records, class_pixel_counts, student),
    ]
    if recipe == HYBRID_RECIPE and not is_model_fixed:
        choices.append(heuristics.choose_frozen_blocks(cfg, minutes))
    if teacher:
        choices.append(heuristics.choose_teacher_caching(cfg, minutes))
    if minutes is None:
        choices.append(heuristics.choose_fixed_schedule(cfg, explicit_keys))
    return _apply_choices(cfg, choices, explicit_keys)


def _select_recipe(
    settings: CfgNode, checkpoint: Checkpoint | None, has_explicit_trunk: bool
) -> tuple[str, str]:
    """Return the recipe's name and the reason for it."""
    if has_explicit_trunk or checkpoint:
        source = checkpoint.config() if checkpoint and not has_explicit_trunk else settings
        is_transformer = is_plain_transformer(source.MODEL.BACKBONE.TRUNK)
        reason = "as given" if has_explicit_trunk else "as in MODEL.WEIGHTS"
        return HYBRID_RECIPE if is_transformer else _CONVOLUTIONAL_RECIPE, reason
    if not settings.MODEL.WEIGHTS:
        return _CONVOLUTIONAL_RECIPE, "since a transformer needs pretrained weights"
    if settings.MODEL.DEVICE.startswith("cuda"):
        return _GPU_RECIPE, "the larger one with OCR and SSR, since there is a GPU"
    return HYBRID_RECIPE, "which converges fastest on a CPU"


def _apply_choices(
    cfg: CfgNode, choices: list[heuristics.Choice], explicit_keys: Collection[str]
) -> tuple[CfgNode, list[str]]:
    overrides: dict[str, object] = {}
    rationale = []
    for choice in choices:
        overrides |= {key: x for key, x in choice.overrides.items() if key not in explicit_keys}
        kept_keys = ", ".join(key for key in choice.overrides if key in explicit_keys)
        note = f" Your own {kept_keys} takes precedence." if kept_keys else ""
        rationale.append(choice.rationale + note)
    return copy_config(cfg, overrides), rationale
