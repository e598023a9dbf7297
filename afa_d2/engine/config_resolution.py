"""Deciding every key that a config leaves to its datasets or its checkpoint."""

import os
from collections.abc import Collection, Sequence
from enum import Enum, auto

from detectron2.config import CfgNode

from ..checkpoint.format import Checkpoint, read_checkpoint
from ..config.defaults import IMAGENET_WEIGHTS, META_ARCHITECTURE
from ..config.migration import migrate_config
from ..config.nodes import DATASET_LISTS, list_dataset_names
from ..config.validation import check_unused_keys, check_values
from ..data import LabelSpace, get_label_space
from ..data.formats.registration import FOLDER_PREFIX, bind_dataset_names
from ..data.validation import measure_band_ranges
from ..modeling.preprocessing import resolve_preprocessing
from ..utils.errors import UserError

_DETECTOR_ARCHITECTURES = ("GeneralizedRCNN", "PanopticFPN", "RetinaNet")


class Purpose(Enum):
    """What a config is resolved for."""

    NEW_RUN = auto()  # the datasets define the input ranges
    EVALUATION = auto()  # also resuming: the datasets are read, in the checkpoint's input ranges
    PREDICTION = auto()  # the datasets may no longer exist


def resolve_config(
    cfg: CfgNode,
    purpose: Purpose,
    checkpoint: Checkpoint | None = None,
    explicit_keys: Collection[str] | None = None,
) -> CfgNode:
    """Return a copy with the dataset names, the class count and the preprocessing decided.

    Args:
        cfg: the user's settings.
        purpose: determines whether the datasets or the checkpoint take precedence.
        checkpoint: the weights that the model starts from.
        explicit_keys: as for `resolve_preprocessing`.
    """
    cfg = migrate_config(cfg)
    if checkpoint and not checkpoint.is_described:
        checkpoint = None
    binds_directory = purpose is not Purpose.PREDICTION or uses_dataset_directory(cfg, checkpoint)
    if binds_directory:
        for key in DATASET_LISTS:
            cfg.DATASETS[key] = bind_dataset_names(cfg.DATASETS[key], cfg.DATASETS.FOLDER)

    head = cfg.MODEL.SEM_SEG_HEAD
    if not head.NUM_CLASSES:
        dataset_names = list_dataset_names(cfg)
        if checkpoint and has_folder_name(dataset_names) and not cfg.DATASETS.FOLDER:
            label_space = checkpoint.label_space
        else:
            _require_datasets(cfg, dataset_names)
            label_space = get_label_space(dataset_names[0])
        head.NUM_CLASSES = len(label_space)
        if head.IGNORE_VALUE == 255:
            head.IGNORE_VALUE = label_space.ignore

    trained_cfg = checkpoint.config() if checkpoint else None
    dataset_ranges = None
    if purpose is Purpose.NEW_RUN and not cfg.INPUT.RANGES:
        _require_datasets(cfg, list_dataset_names(cfg))
        dataset_ranges = next(map(measure_band_ranges, cfg.DATASETS.TRAIN), ())
    return resolve_preprocessing(cfg, trained_cfg, dataset_ranges, explicit_keys)


def validate_run_config(cfg: CfgNode) -> None:
    """Check every key, since a config may have been edited after it was loaded."""
    cfg = migrate_config(cfg)
    if cfg.MODEL.META_ARCHITECTURE in _DETECTOR_ARCHITECTURES:
        raise UserError(
            f"MODEL.META_ARCHITECTURE is {cfg.MODEL.META_ARCHITECTURE}, but this trainer is for "
            "label maps. Train detectors with DefaultTrainer."
        )
    check_values(cfg, check_all=True)
    if cfg.MODEL.META_ARCHITECTURE != META_ARCHITECTURE:
        check_unused_keys(cfg)


def read_initial_checkpoint(cfg: CfgNode) -> Checkpoint | None:
    """Read ``MODEL.WEIGHTS``, unless it names no checkpoint. A resumed run's may be deleted."""
    weights = cfg.MODEL.WEIGHTS.partition("?")[0]
    is_url = "://" in weights and weights != IMAGENET_WEIGHTS
    is_pickle = weights.endswith(".pkl")  # rejected when it is read
    return read_checkpoint(weights) if is_url or is_pickle or os.path.exists(weights) else None


def get_shared_label_space(cfg: CfgNode, dataset_names: Sequence[str]) -> LabelSpace:
    """Return the classes that the datasets and the model have in common, or raise `UserError`.

    Args:
        cfg: resolved.
        dataset_names: must have identical class names.
    """
    _require_datasets(cfg, dataset_names)
    label_space, *other_spaces = map(get_label_space, dataset_names)
    if any(other.names != label_space.names for other in other_spaces):
        raise UserError(
            f"The datasets {dataset_names} have different classes. Use them in separate runs."
        )
    if len(label_space) != cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES:
        raise UserError(
            f"{dataset_names[0]} has {len(label_space)} classes, but "
            f"MODEL.SEM_SEG_HEAD.NUM_CLASSES is {cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES}. Set it to 0 "
            "to count them from the data."
        )
    return label_space


def uses_dataset_directory(cfg: CfgNode, checkpoint: Checkpoint | None) -> bool:
    """Return whether prediction takes its classes from ``DATASETS.FOLDER``.

    Args:
        cfg: a stored one has its class count, and must stay usable without its dataset.
        checkpoint: one that stores class names, if any.
    """
    directory = cfg.DATASETS.FOLDER
    if directory and not cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES:
        return True
    return checkpoint is None and os.path.exists(directory)


def has_folder_name(dataset_names: Sequence[str]) -> bool:
    return any(name.startswith(FOLDER_PREFIX) for name in dataset_names)


def _require_datasets(cfg: CfgNode, dataset_names: Sequence[str]) -> None:
    if not dataset_names or (has_folder_name(dataset_names) and not cfg.DATASETS.FOLDER):
        raise UserError(
            "There is no data. Pass DATASETS.FOLDER with the path of a dataset directory, or name "
            "registered datasets in DATASETS.TRAIN and DATASETS.TEST."
        )
