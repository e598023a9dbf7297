"""PASCAL-Context with its 59 frequent classes, with or without a background class for the rest."""

from functools import partial
from pathlib import Path

import numpy as np

from ...utils.errors import UserError
from ...utils.file_io import read_text
from ..catalog import Record, register_dataset
from ..label_space import BLACK, LabelSpace, generate_colors
from ..readers.boundaries import read_mat
from ..readers.masks import convert_values_to_labels
from .files import (
    build_paired_records,
    index_files_by_id,
    require_counterparts,
    require_directory,
)

# Each class's id among the release's 459.
_RAW_IDS = {
    **{"aeroplane": 2, "bag": 9, "bed": 18, "bedclothes": 19, "bench": 22, "bicycle": 23},
    **{"bird": 25, "boat": 31, "book": 33, "bottle": 34, "building": 44, "bus": 45, "cabinet": 46},
    **{"car": 59, "cat": 65, "ceiling": 68, "chair": 72, "cloth": 80, "computer": 85, "cow": 98},
    **{"cup": 104, "curtain": 105, "dog": 113, "door": 115, "fence": 144, "floor": 158},
    **{"flower": 159, "food": 162, "grass": 187, "ground": 189, "horse": 207, "keyboard": 220},
    **{"light": 232, "motorbike": 258, "mountain": 259, "mouse": 260, "person": 284, "plate": 295},
    **{"platform": 296, "pottedplant": 308, "road": 324, "rock": 326, "sheep": 347, "shelves": 349},
    **{"sidewalk": 354, "sign": 355, "sky": 360, "snow": 366, "sofa": 368, "table": 397},
    **{"track": 415, "train": 416, "tree": 420, "truck": 424, "tvmonitor": 427, "wall": 440},
    **{"water": 445, "window": 454, "wood": 458},
}
_COLORS = generate_colors(len(_RAW_IDS))
# Masks store 0 for the background and 1 to 59 for the classes.
CONTEXT_60 = LabelSpace(("background", *_RAW_IDS), (BLACK, *_COLORS), has_color_masks=False)
CONTEXT_59 = LabelSpace(
    names=tuple(_RAW_IDS),
    colors=_COLORS,
    values=tuple(range(1, 60)),
    ignored_values=(0,),
    has_color_masks=False,
)

_ROOTS = ("VOCdevkit/VOC2010", "VOC2010")
_IMAGE_ARCHIVE = "VOCtrainval_03-May-2010.tar"
_LABEL_ARCHIVE = "PASCAL-Context's trainval.tar.gz"


def load_split(split: str) -> list[Record]:
    """Return "train" or "val", with the release's .mat labels or else with converted PNG masks."""
    image_directory = _find_voc_path(_IMAGE_ARCHIVE, "JPEGImages")
    list_path = _find_voc_path(
        _IMAGE_ARCHIVE, f"ImageSets/SegmentationContext/{split}.txt", f"ImageSets/Main/{split}.txt"
    )
    mask_directory = _find_voc_path(_LABEL_ARCHIVE, "trainval", "SegmentationClassContext")
    images = index_files_by_id(image_directory)
    mat_files = index_files_by_id(mask_directory, suffixes=[".mat"])
    masks = mat_files or index_files_by_id(mask_directory)
    entries = {image_id: Path(image_id) for image_id in read_text(list_path).split()}
    require_counterparts(entries, images, image_directory, _IMAGE_ARCHIVE)
    require_counterparts(entries, masks, mask_directory, _LABEL_ARCHIVE)
    records = build_paired_records({image_id: images[image_id] for image_id in entries}, masks)
    if mat_files:
        return [record | {"read_labels": _read_mat_labels} for record in records]
    return records


def _find_voc_path(archive: str, *relative_paths: str) -> Path:
    candidates = [f"{root}/{path}" for path in relative_paths for root in _ROOTS]
    return require_directory(archive, *candidates)


def _read_mat_labels(record: Record) -> np.ndarray:
    path = record["sem_seg_file_name"]
    raw_ids = read_mat(path).get("LabelMap", np.empty(0))
    if raw_ids.ndim != 2 or raw_ids.dtype.kind != "u" or raw_ids.dtype.itemsize > 2:
        raise UserError(f"{path} contains no H×W `LabelMap` of 16-bit ids. Unpack it again.")
    lookup_table = np.zeros(1 << 16, np.uint8)
    lookup_table[list(_RAW_IDS.values())] = range(1, len(_RAW_IDS) + 1)
    values = lookup_table[np.ascontiguousarray(raw_ids)]
    return convert_values_to_labels(values, record["label_space"], path)


for _label_space in (CONTEXT_59, CONTEXT_60):
    for _split in ("train", "val"):
        _name = f"afa_pascal_context_{len(_label_space)}_{_split}"
        register_dataset(
            _name, partial(load_split, _split), _label_space.replace_encoding("values")
        )
