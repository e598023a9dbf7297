"""CamVid with 11 classes: the SegNet tutorial's copy, or the original release with colour masks."""

from functools import partial
from pathlib import Path

from ..catalog import Record, register_dataset
from ..label_space import Color, LabelSpace
from .files import (
    build_paired_records,
    find_path,
    get_datasets_root,
    require_counterparts,
    require_directory,
    require_files,
)

# The release's colours for each class, as the digits R/64, G/64 and B/64. Overlays use the first.
_COLOR_CODES = {
    "sky": "222",
    "building": "200 021 130 101 302",
    "pole": "332 001",
    "road": "212 203 301",
    "pavement": "003 132 223",
    "tree": "220 330",
    "sign": "322 221 011",
    "fence": "112",
    "car": "102 123 323 312 211",
    "pedestrian": "110 321 103 121",
    "bicyclist": "023 303",
}


def _parse_colors(codes: str) -> list[Color]:
    return [(64 * int(code[0]), 64 * int(code[1]), 64 * int(code[2])) for code in codes.split()]


_CLASS_COLORS = [_parse_colors(codes) for codes in _COLOR_CODES.values()]
CAMVID = LabelSpace(
    names=tuple(_COLOR_CODES),
    colors=tuple(colors[0] for colors in _CLASS_COLORS),
    ignored_values=(11,),
    more_colors=tuple(
        (color, label) for label, colors in enumerate(_CLASS_COLORS) for color in colors
    ),
    ignores_other_colors=True,
)
_SEGNET_ARCHIVE = "the CamVid directory of the SegNet tutorial"
_ORIGINAL_ARCHIVES = "701_StillsRaw_full.zip and LabeledApproved_full.zip"


def load_split(split: str) -> list[Record]:
    """Return the records of SegNet's copy, unless only the original release is present."""
    root = get_datasets_root()
    has_original = find_path(
        root, f"CamVid/{split}_labels", "CamVid/701_StillsRaw_full", "CamVid/LabeledApproved_full"
    )
    if has_original and not find_path(root, f"CamVid/{split}annot"):
        return load_original_split(split)
    return _load_pairs(_SEGNET_ARCHIVE, split, f"{split}annot")


def load_original_split(split: str) -> list[Record]:
    """Return full-resolution records, split by directory if present, or else by frame name."""
    if find_path(get_datasets_root(), f"CamVid/{split}_labels"):
        return _load_pairs("CamVid", split, f"{split}_labels")
    records = _load_pairs(_ORIGINAL_ARCHIVES, "701_StillsRaw_full", "LabeledApproved_full")
    return [
        record for record in records if get_standard_split(Path(record["file_name"]).stem) == split
    ]


def get_standard_split(frame_name: str) -> str:
    """Return the split of a frame such as ``0016E5_07959``, in the 367/101/233 partition."""
    sequence, _, frame_number = frame_name.upper().partition("_")
    if sequence == "SEQ05VD" or (sequence == "0001TP" and frame_number >= "008550"):
        return "test"
    if sequence == "0016E5" and "07959" <= frame_number <= "08159":
        return "val"
    return "train"


def _load_pairs(archive: str, image_subdirectory: str, mask_subdirectory: str) -> list[Record]:
    image_directory = require_directory(archive, f"CamVid/{image_subdirectory}")
    mask_directory = require_directory(archive, f"CamVid/{mask_subdirectory}")
    images = require_files(image_directory, archive)
    masks = require_files(mask_directory, archive, "_L", "")
    require_counterparts(images, masks, mask_directory, archive)
    require_counterparts(masks, images, image_directory, archive)
    return build_paired_records(images, masks)


for _split in ("train", "val", "test"):
    register_dataset(f"afa_camvid_{_split}", partial(load_split, _split), CAMVID)
    register_dataset(f"afa_camvid_original_{_split}", partial(load_original_split, _split), CAMVID)
