"""Cityscapes as its archives unpack, in the directory layout of Detectron2 or of dla-afa."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ..catalog import Record, register_dataset
from ..label_space import LabelSpace
from ..readers.images import read_image
from ..readers.labels import check_same_size
from ..readers.masks import read_mask
from .files import (
    build_paired_records,
    index_files_by_id,
    require_counterparts,
    require_directory,
    require_files,
)

logger = logging.getLogger(__name__)

# name: (label id, colour), in train-id order
_CLASSES = {
    "road": (7, (128, 64, 128)),
    "sidewalk": (8, (244, 35, 232)),
    "building": (11, (70, 70, 70)),
    "wall": (12, (102, 102, 156)),
    "fence": (13, (190, 153, 153)),
    "pole": (17, (153, 153, 153)),
    "traffic light": (19, (250, 170, 30)),
    "traffic sign": (20, (220, 220, 0)),
    "vegetation": (21, (107, 142, 35)),
    "terrain": (22, (152, 251, 152)),
    "sky": (23, (70, 130, 180)),
    "person": (24, (220, 20, 60)),
    "rider": (25, (255, 0, 0)),
    "car": (26, (0, 0, 142)),
    "truck": (27, (0, 0, 70)),
    "bus": (28, (0, 60, 100)),
    "train": (31, (0, 80, 100)),
    "motorcycle": (32, (0, 0, 230)),
    "bicycle": (33, (119, 11, 32)),
}
TRAIN_IDS = LabelSpace(tuple(_CLASSES), tuple(color for _, color in _CLASSES.values()))
_EVALUATED_IDS = tuple(label_id for label_id, _ in _CLASSES.values())
_IGNORED_IDS = tuple(label_id for label_id in range(34) if label_id not in _EVALUATED_IDS)
LABEL_IDS = replace(TRAIN_IDS, values=_EVALUATED_IDS, ignored_values=_IGNORED_IDS).replace_encoding(
    "values"
)

_FRAME_COUNTS = {"train": 2975, "val": 500, "test": 1525, "train_extra": 19998}
_AUTO_LABEL_ARCHIVE = (
    "the auto-labelled train_extra set of Tao, Sapra and Catanzaro's hierarchical multi-scale "
    "attention (to train without it, pass DATASETS.EXTRA '()')"
)
# Outside these rows and columns are the ego vehicle and the rectification border.
_VALID_REGION = np.s_[15:840, 14:2030]
# In 0-255. Automatic labels with a lower confidence are ignored.
_MIN_CONFIDENCE = 128
# For these classes the coarse labels override the automatic ones.
_COARSE_LABELS = [TRAIN_IDS.names.index(name) for name in ("truck", "bus", "train")]


def load_split(split: str) -> list[Record]:
    """Return "train" or "val" with fine labels, "train_extra" with coarse ones, or "test"."""
    image_archive = (
        "leftImg8bit_trainextra" if split == "train_extra" else "leftImg8bit_trainvaltest"
    )
    if split == "test":  # its masks contain no evaluated class
        image_directory = _find_split_directory(image_archive, "leftImg8bit", split)
        images = require_files(image_directory, f"{image_archive}.zip", "_leftImg8bit")
        records = build_paired_records(images, None)
    else:
        records = _load_labelled_split(split, image_archive)
    if len(records) != _FRAME_COUNTS[split]:
        logger.warning(
            "Cityscapes %s has %d frames here and %d in the release.",
            split,
            len(records),
            _FRAME_COUNTS[split],
        )
    return records


def load_auto_labelled() -> list[Record]:
    """Return "train_extra" with the labels that a model predicted, and their confidence."""
    directory = require_directory(
        _AUTO_LABEL_ARCHIVE, "cityscapes/refinement", "cityscapes/autolabelled"
    )
    masks = require_files(directory, _AUTO_LABEL_ARCHIVE, "_leftImg8bit")
    confidences = index_files_by_id(directory, "_leftImg8bit_prob")
    records = load_split("train_extra")
    images = {record["image_id"]: Path(record["file_name"]) for record in records}
    require_counterparts(images, masks, directory, _AUTO_LABEL_ARCHIVE)
    require_counterparts(images, confidences, directory, _AUTO_LABEL_ARCHIVE)
    for record in records:
        record.update(
            read_labels=_read_auto_labels,
            coarse_file_name=record["sem_seg_file_name"],
            confidence_file_name=str(confidences[record["image_id"]]),
            sem_seg_file_name=str(masks[record["image_id"]]),
        )
    return records


def _load_labelled_split(split: str, image_archive: str) -> list[Record]:
    label_type = "gtCoarse" if split == "train_extra" else "gtFine"
    mask_archive = "gtCoarse" if split == "train_extra" else "gtFine_trainvaltest"
    mask_directory = _find_split_directory(mask_archive, label_type, split)
    image_directory = _find_split_directory(image_archive, "leftImg8bit", split)
    images = require_files(image_directory, f"{image_archive}.zip", "_leftImg8bit")
    masks = require_files(mask_directory, f"{mask_archive}.zip", f"_{label_type}_labelIds")
    require_counterparts(images, masks, mask_directory, f"{mask_archive}.zip")
    require_counterparts(masks, images, image_directory, f"{image_archive}.zip")
    records = build_paired_records(images, masks)
    instance_masks = index_files_by_id(mask_directory, f"_{label_type}_instanceIds")
    for record in records:
        if record["image_id"] in instance_masks:
            record["instance_file_name"] = str(instance_masks[record["image_id"]])
    return records


def _find_split_directory(archive_stem: str, subdirectory: str, split: str) -> Path:
    return require_directory(
        f"{archive_stem}.zip",
        f"cityscapes/{subdirectory}/{split}",
        f"cityscapes/{archive_stem}/{subdirectory}/{split}",  # the layout of dla-afa
    )


def _read_auto_labels(record: Record) -> np.ndarray:
    """Merge automatic and coarse labels, and ignore unreliable pixels unless "skip_filtering"."""
    labels = read_mask(record["sem_seg_file_name"], LABEL_IDS)
    is_filtered = not record.get("skip_filtering")
    if is_filtered:
        valid_labels = labels[_VALID_REGION]
        labels = np.full_like(labels, LABEL_IDS.ignore)
        labels[_VALID_REGION] = valid_labels
    coarse_path = record["coarse_file_name"]
    coarse_labels = None
    for label in _COARSE_LABELS:
        if not (labels == label).any():
            continue
        if coarse_labels is None:
            coarse_labels = read_mask(coarse_path, LABEL_IDS)
            check_same_size(coarse_labels.shape, labels.shape, coarse_path, "its automatic label")
        labels[coarse_labels == label] = label
    if is_filtered:
        confidence_path = record["confidence_file_name"]
        confidence = read_image(confidence_path)[..., 0]
        check_same_size(confidence.shape, labels.shape, confidence_path, "its automatic label")
        labels[confidence < _MIN_CONFIDENCE] = LABEL_IDS.ignore
    return labels


for _split in _FRAME_COUNTS:
    register_dataset(
        f"afa_cityscapes_{_split}",
        partial(load_split, _split),
        LABEL_IDS,
        "afa_cityscapes",
        split=_split,
    )
register_dataset("afa_cityscapes_train_auto", load_auto_labelled, LABEL_IDS)
