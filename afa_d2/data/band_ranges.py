"""Combining the scans of a dataset's images into one image type and one range for each band."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..utils.errors import format_truncated_list
from .catalog import Record
from .readers.images import Ranges
from .scan import SampleScan

# One image whose values span this many times the range of all others is in other units.
_MAX_SPAN_RATIO = 20


class BandSummary(NamedTuple):
    image_type: str
    ranges: Ranges  # empty for 8-bit grey or RGB images
    warnings: list[str]


def summarize_bands(records: Sequence[Record], scans: Sequence[SampleScan]) -> BandSummary:
    """Return the most frequent image type, and the ranges over the images of that type.

    Args:
        records: of the training split.
        scans: one for each record.
    """
    type_counts = Counter(scan.image_type for scan in scans if scan.image_type)
    image_type = max(type_counts, key=type_counts.__getitem__, default="")
    pairs = [
        x for x in zip(records, scans, strict=True) if x[1].image_type == image_type and x[1].ranges
    ]
    if not pairs:
        return BandSummary(image_type, (), [])
    warnings = []
    if paths := [record["file_name"] for record, scan in pairs if scan.has_fill_value]:
        warnings.append(
            f"{format_truncated_list(paths)}: a fill value such as -9999 or -3.4e38 has no no-data "
            "tag. It is excluded from the bands' ranges."
        )
    image_ranges = np.array([scan.ranges for _, scan in pairs])
    bounds = _combine_ranges(image_ranges)
    if len(pairs) >= 3:
        widest = int(np.nan_to_num(abs(image_ranges)).max((1, 2)).argmax())
        other_bounds = _combine_ranges(np.delete(image_ranges, widest, 0))
        if (np.diff(bounds) > _MAX_SPAN_RATIO * np.diff(other_bounds)).all():
            bounds = other_bounds
            warnings.append(
                f"{pairs[widest][0]['file_name']} has values far outside those of all other "
                "images, and is clipped to their ranges. It may be in other units."
            )
    return BandSummary(image_type, bounds.tolist(), warnings)


def find_type_mismatch(
    records: Sequence[Record], scans: Sequence[SampleScan], image_type: str
) -> str:
    """Return an error message if any image is not of the type, or else an empty string.

    Args:
        records, scans: of any split.
        image_type: from `summarize_bands`.
    """
    for record, scan in zip(records, scans, strict=True):
        if image_type and scan.image_type not in ("", image_type):
            return (
                f"The images are of different kinds: most have {image_type}, and "
                f"{record['file_name']} has {scan.image_type}. Save them all alike."
            )
    return ""


def _combine_ranges(image_ranges: np.ndarray) -> np.ndarray:
    """(N, C, 2) → (C, 2), with a positive width."""
    low = np.nan_to_num(np.fmin.reduce(image_ranges)[:, 0])
    high = np.nan_to_num(np.fmax.reduce(image_ranges)[:, 1])
    return np.stack([low, np.where(high > low, high, low + 1)], 1)
