"""BDD100K's 10K segmentation images, in the layout of any of its three releases."""

import json
import logging
from collections.abc import Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from ...utils.errors import UserError, format_truncated_list
from ...utils.file_io import read_text
from ..catalog import Record, register_dataset
from ..label_space import LabelSpace
from .cityscapes import TRAIN_IDS
from .files import (
    build_paired_records,
    require_counterparts,
    require_directory,
    require_files,
)

logger = logging.getLogger(__name__)

_IMAGE_ARCHIVE = "the 10K Images archive of BDD100K"
_LABEL_ARCHIVE = "the Semantic Segmentation archive of BDD100K"
_IMAGE_PATH_TEMPLATES = ("bdd100k/images/10k/{}", "bdd100k/10k/{}", "bdd100k/seg/images/{}")
_LABEL_PATH_TEMPLATES = (
    "bdd100k/labels/sem_seg/masks/{}",
    "bdd100k/labels/sem_seg/colormaps/{}",
    "bdd100k/labels/sem_seg/rles/sem_seg_{}.json",
    "bdd100k/labels/{}",
    "bdd100k/seg/labels/{}",
)
# Portrait images, whose mask is landscape or absent.
_PORTRAIT_IDS = {
    "3d581db5-2564fb7e",
    "52e3fd10-c205dec2",
    "781756b0-61e0a182",
    "78ac84ba-07bd30c2",
    "80a9e37d-e4548ac1",
    "9342e334-33d167eb",
}
# The later releases have this many masks without an image. More indicate an incomplete download.
_MAX_ORPHAN_MASKS = 6


def load_split(split: str) -> list[Record]:
    """Return the records of "train", "val" or "test", without the release's defective frames."""
    image_candidates = [template.format(split) for template in _IMAGE_PATH_TEMPLATES]
    image_directory = require_directory(_IMAGE_ARCHIVE, *image_candidates)
    images = require_files(image_directory, _IMAGE_ARCHIVE)
    if split == "test":
        return build_paired_records(images, None)

    label_candidates = [template.format(split) for template in _LABEL_PATH_TEMPLATES]
    label_path = require_directory(_LABEL_ARCHIVE, *label_candidates)
    rle_frames = read_frames(label_path) if label_path.is_file() else {}
    if rle_frames:
        masks = dict.fromkeys(rle_frames, label_path)
    else:
        masks = require_files(label_path, _LABEL_ARCHIVE, "_train_id", "")

    orphan_ids = masks.keys() - images.keys()
    if len(orphan_ids) > _MAX_ORPHAN_MASKS:
        require_counterparts(masks, images, image_directory, _IMAGE_ARCHIVE)
    skipped_ids = sorted((images.keys() & _PORTRAIT_IDS) | orphan_ids)
    images = {image_id: path for image_id, path in images.items() if image_id not in _PORTRAIT_IDS}
    require_counterparts(images, masks, label_path, _LABEL_ARCHIVE)
    if skipped_ids:
        _warn_once(split, format_truncated_list(skipped_ids, 12))

    records = build_paired_records(images, masks)
    encoding = "colors" if label_path.parent.name.lower() == "colormaps" else "values"
    label_space = TRAIN_IDS.replace_encoding(encoding)
    for record in records:
        record["label_space"] = label_space
        if rle_frames:
            record.update(read_labels=_read_rle_labels, sem_seg_rle=rle_frames[record["image_id"]])
    return records


def decode_rle(
    regions: Iterable[dict[str, Any]],
    label_space: LabelSpace,
    source: str,
    size: Sequence[int] = (),
) -> np.ndarray:
    """Return the (H, W) labels of one Scalabel frame.

    Args:
        regions: the frame's labels, each with a "category" and an "rle".
        label_space: the evaluated classes. Other categories, such as "parking", are ignored.
        source: names the frame in error messages.
        size: (H, W) of the result if no region has an RLE.
    """
    rle_regions = [region for region in regions if region.get("rle")]
    if rle_regions:
        size = rle_regions[0]["rle"]["size"]
    elif not size:
        raise UserError(f"{source} has no RLE labels. Use the PNG masks instead.")
    class_names = label_space.names
    class_regions = [region for region in rle_regions if region.get("category") in class_names]
    if rle_regions and not class_regions:
        raise UserError(f"{source} has none of the categories {', '.join(class_names)}.")
    labels = np.full(size, label_space.ignore, label_space.dtype)
    for region in class_regions:
        labels[coco_mask.decode(region["rle"]) > 0] = class_names.index(region["category"])
    return labels


def read_frames(path: Path) -> dict[str, list[dict[str, Any]]]:
    """Return the labels of each frame in a Scalabel JSON file, by the stem of the frame's name."""
    text = read_text(path)
    try:
        content = json.loads(text)
        frames = content["frames"] if isinstance(content, dict) else content
        return {Path(frame["name"]).stem: frame.get("labels") or [] for frame in frames}
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{path} is not a Scalabel list of frames with names. Unpack or write it again."
        ) from error


def _read_rle_labels(record: Record) -> np.ndarray:
    source = f"{record['image_id']} in {record['sem_seg_file_name']}"
    return decode_rle(record["sem_seg_rle"], record["label_space"], source)


@cache
def _warn_once(split: str, skipped_ids: str) -> None:
    logger.warning("BDD100K %s: skipping portrait frames and orphan masks: %s.", split, skipped_ids)


for _split in ("train", "val", "test"):
    register_dataset(f"afa_bdd100k_{_split}", partial(load_split, _split), TRAIN_IDS, "afa_bdd100k")
