"""Reading a record's image, alone or with its labels.

These optional keys of a record replace the opening of its image file:

- "read_image": a function from the record to its (H, W, C) image.
- "read_image_bytes": a function that returns the content of an image file.
"""

import numpy as np
from PIL import Image

from .images import (
    Ranges,
    convert_to_rgb,
    load_array,
    open_file,
    open_pixels,
    rescale_intensity,
)
from .labels import Record, check_same_size, get_image_path, open_labels
from .rasters import Raster, Windowed


def open_image_file(record: Record) -> Image.Image | Raster:
    """`open_file` for a record's image."""
    content = record["read_image_bytes"]() if "read_image_bytes" in record else None
    return open_file(get_image_path(record), record.get("page"), content)


def read_record_image(record: Record, ranges: Ranges = ()) -> np.ndarray:
    """Return a record's entire image, (H, W, C), in the format of `open_image`.

    Args:
        record: from `load_records`.
        ranges: ``INPUT.RANGES``; empty for 8-bit RGB.
    """
    return load_array(_open_record_image(record, ranges), record["file_name"])


def read_record_rgb(record: Record) -> np.ndarray:
    """Return a record's image as (H, W, 3) uint8, for visualization."""
    ranges = record.get("ranges", ())
    image = read_record_image(record, ranges)
    return convert_to_rgb(rescale_intensity(image, ranges))


def open_sample(
    record: Record, ranges: Ranges = ()
) -> tuple[np.ndarray | Windowed, np.ndarray | Windowed]:
    """Return a record's (H, W, C) image and (H, W) labels. TIFFs are read lazily, when sliced.

    Args:
        record: from `load_records`. If it has no mask, every pixel has the ignore label.
        ranges: ``INPUT.RANGES``; empty for 8-bit RGB.
    """
    image = _open_record_image(record, ranges)
    if "sem_seg_file_name" not in record:
        label_space = record["label_space"]
        return image, np.broadcast_to(label_space.dtype(label_space.ignore), image.shape[:2])
    labels = open_labels(record)
    check_same_size(labels.shape, image.shape[:2], record["sem_seg_file_name"], record["file_name"])
    return image, labels


def _open_record_image(record: Record, ranges: Ranges) -> np.ndarray | Windowed:
    if "read_image" in record:
        return record["read_image"](record)
    return open_pixels(open_image_file(record), ranges, get_image_path(record), record.get("box"))
