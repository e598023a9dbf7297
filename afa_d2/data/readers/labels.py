"""Reading a record's ground truth.

These optional keys of a record replace or restrict the decoding of its mask file:

- "read_labels": a function from the record to (H, W) labels.
- "sem_seg_shapes": the `Annotations` to rasterize, for an image of "image_size".
- "instance_class": the mask holds object ids, and this is the objects' class name.
- "page": the page of a TIFF stack.
- "box": the window of a large raster that the record covers.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...utils.errors import UserError
from ..label_space import BLACK, UNCOVERED, Pixel
from .images import load_array, open_file
from .masks import RawMask, decode_raw_mask
from .rasterization import rasterize_classes, rasterize_object_ids
from .rasters import TIFF_SUFFIXES, Box, Raster, Windowed

Record = dict[str, Any]


def get_image_path(record: Record) -> str:
    """Return the path of the image file, without the ``#<part>`` suffix of a slice or window."""
    return record.get("whole_file_name") or record["file_name"]


def read_labels(record: Record) -> np.ndarray:
    """Return the (H, W) labels of a record from `load_records`."""
    return load_array(open_labels(record), record["sem_seg_file_name"])


def open_labels(record: Record) -> np.ndarray | Windowed:
    """Return the (H, W) labels of a record. Those of a TIFF are read lazily, when sliced."""
    if "read_labels" in record:
        return record["read_labels"](record)
    file = open_label_source(record)

    def read_window(box: Box | None) -> np.ndarray:
        raw_mask = decode_label_source(record, file, box)
        return raw_mask.convert_to_labels(record["label_space"], record["sem_seg_file_name"])

    if isinstance(file, Raster):
        return Windowed(read_window, record.get("box", file.box))
    return read_window(None)


def read_instance_ids(record: Record) -> np.ndarray | None:
    """Return (H, W) int32 object ids with 0 for none, or None if the labels have no objects."""
    if "sem_seg_shapes" in record:
        return rasterize_object_ids(
            record["sem_seg_shapes"], record["image_size"], record.get("box")
        )
    if "instance_class" not in record:
        return None
    path = record["sem_seg_file_name"]
    raw_mask = decode_raw_mask(open_label_source(record), path, record.get("box"))
    ids = [_get_object_id(pixel) for pixel in raw_mask.pixels]
    return raw_mask.apply_lookup_table(np.array(ids, np.int32))


def open_label_source(record: Record) -> Any:
    """Return the open mask file or, for annotations, the image if it is a `Raster`."""
    if "sem_seg_shapes" not in record:
        return open_file(record["sem_seg_file_name"], record.get("page"))
    path = get_image_path(record)
    return open_file(path, record.get("page")) if path.lower().endswith(TIFF_SUFFIXES) else None


def decode_label_source(record: Record, file: Any, box: Box | None) -> RawMask:
    """Return a record's mask before its values are mapped to labels.

    Args:
        record: with "image_size" if it has "sem_seg_shapes".
        file: from `open_label_source`.
        box: the window to read; None for the entire mask.
    """
    if "sem_seg_shapes" in record:
        return rasterize_classes(record["sem_seg_shapes"], record["image_size"], box, file)
    raw_mask = decode_raw_mask(file, record["sem_seg_file_name"], box)
    if "instance_class" not in record:
        return raw_mask

    def convert_pixel(pixel: Pixel) -> Pixel:
        if pixel.form in ("named", "jpeg"):
            return pixel
        if pixel.is_nodata and pixel.value:
            return Pixel("named", name=None)
        return Pixel("named", name=record["instance_class"] if _get_object_id(pixel) else UNCOVERED)

    return raw_mask._replace(pixels=[convert_pixel(pixel) for pixel in raw_mask.pixels])


def check_same_size(
    actual_size: Sequence[int], expected_size: Sequence[int], name: str, reference_name: str
) -> None:
    """Raise `UserError` if two sizes differ.

    Args:
        actual_size: (H, W) of the file to check.
        expected_size: (H, W) of the reference.
        name: of the file, for the message.
        reference_name: of the reference, for the message.
    """
    if tuple(actual_size) == tuple(expected_size):
        return
    remedy = "Make them the same size, resizing masks by nearest neighbour."
    if tuple(actual_size) == tuple(expected_size)[::-1]:
        remedy = (
            "One is rotated by 90°. Files are oriented by their EXIF orientation tag: give both "
            "the same tag, or remove it if the mask was drawn on the unrotated pixels."
        )
    raise UserError(
        f"{name} is {actual_size[0]}×{actual_size[1]} (height×width), but {reference_name} is "
        f"{expected_size[0]}×{expected_size[1]}. {remedy}"
    )


def _get_object_id(pixel: Pixel) -> int:
    if pixel.is_nodata:
        return 0
    if pixel.value is None:
        return int.from_bytes(bytes(pixel.color or BLACK), "big")
    return max(int(pixel.value), 0)
