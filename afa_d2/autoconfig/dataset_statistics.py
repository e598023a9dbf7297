"""Statistics of a sample of the training images, for the heuristics."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from ..data.catalog import Record
from ..data.readers.labels import read_labels
from ..data.readers.samples import read_record_rgb
from ..utils.distributed import map_across_ranks
from ..utils.sequences import subsample_evenly

_MIN_IMAGES = 8
_MAX_IMAGES = 32
_MAX_PIXELS = 3e7
# If the median image has less than this fraction of its pixels labeled, the labels are scribbles.
_MAX_SCRIBBLED_FRACTION = 0.15
_THUMBNAIL_SIZE = (64, 64)
# Thresholds on a centroid's offset from the image center, where 1 is the image border.
_MIN_CLASS_OFFSET = 0.15
_MIN_BRIGHTNESS_OFFSET = 0.02
_MIN_LATERAL_OFFSET = 0.2
# One of twenty offsets exceeds this many standard errors by chance in about 2% of datasets.
_MIN_STANDARD_ERRORS = 3.5


@dataclass(frozen=True)
class DatasetStatistics:
    """
    Attributes:
        image_count: of the sample.
        size: the median shorter and longer side.
        thickness: twice a class's area over its perimeter, which is the width of a stripe, as a
            fraction of the shorter side. The harmonic mean, so thin classes count most. None for
            scribbles, whose width says nothing about the objects.
        vertical_cue: the class, or "brightness", whose centroid is consistently above or below the
            center, if any. Such images have a canonical orientation.
        lateral_pair: a class on the left and one of similar area on the right, if any.
    """

    image_count: int
    size: tuple[int, int]
    thickness: float | None
    vertical_cue: str | None
    lateral_pair: tuple[str, str] | None


class _ImageStatistics(NamedTuple):
    areas: np.ndarray  # (K,)
    perimeters: np.ndarray  # (K,)
    centroid_offsets: np.ndarray  # (K + 1, 2) as (y, x), NaN where absent; the last is brightness


def compute_dataset_statistics(records: Sequence[Record]) -> DatasetStatistics:
    """Every rank calls this, with the same records."""
    sizes = np.array([(record.get("height", 0), record.get("width", 0)) for record in records])
    affordable_count = int(_MAX_PIXELS / sizes.prod(1).mean())
    sample_count = max(min(affordable_count, _MAX_IMAGES), _MIN_IMAGES)
    indices = subsample_evenly(range(len(records)), sample_count)
    per_image = map_across_ranks(_measure_image, [records[i] for i in indices], "Planning")
    areas, perimeters, offsets = map(np.stack, zip(*per_image, strict=True))

    shorter_sides = sizes[indices].min(1, keepdims=True)
    is_present = areas.any(0)
    is_sparse = np.median(areas.sum(1) / sizes[indices].prod(1)) < _MAX_SCRIBBLED_FRACTION
    relative_perimeters = (perimeters / shorter_sides).sum(0)[is_present]
    relative_areas = (areas / shorter_sides**2).sum(0)[is_present]
    perimeter_per_area = float((relative_perimeters / relative_areas).mean())

    class_names = records[0]["label_space"].names
    y_offsets, x_offsets = _compute_significant_offsets(offsets).T
    thresholds = np.array([_MIN_CLASS_OFFSET] * len(class_names) + [_MIN_BRIGHTNESS_OFFSET])
    cue_strengths = abs(y_offsets) / thresholds
    strongest_cue = [*class_names, "brightness"][cue_strengths.argmax()]
    shorter_side, longer_side = np.median(np.sort(sizes), 0).astype(int).tolist()
    return DatasetStatistics(
        image_count=len(indices),
        size=(shorter_side, longer_side),
        thickness=None if is_sparse else 2 / max(perimeter_per_area, 2),
        vertical_cue=strongest_cue if cue_strengths.max() > 1 else None,
        lateral_pair=_find_lateral_pair(class_names, areas.sum(0), y_offsets, x_offsets),
    )


def _measure_image(record: Record) -> _ImageStatistics:
    class_count = len(record["label_space"])
    bin_count = class_count + 1  # the last bin is for ignored pixels
    labels = np.minimum(read_labels(record), class_count)
    perimeters = np.zeros(bin_count)
    for first, second in ((labels[1:], labels[:-1]), (labels[:, 1:], labels[:, :-1])):
        is_edge = first != second
        perimeters += np.bincount(np.append(first[is_edge], second[is_edge]), minlength=bin_count)
    areas = cv2.calcHist([labels], [0], None, [class_count], [0, class_count]).ravel().astype(float)

    small_labels = cv2.resize(
        labels, _THUMBNAIL_SIZE, interpolation=cv2.INTER_NEAREST_EXACT
    ).ravel()
    thumbnail = cv2.resize(read_record_rgb(record), _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)
    brightness = thumbnail.mean(2)
    coordinates = np.meshgrid(*[np.linspace(-1, 1, _THUMBNAIL_SIZE[0])] * 2, indexing="ij")
    with np.errstate(invalid="ignore"):
        counts = np.bincount(small_labels, minlength=bin_count)
        sums = [np.bincount(small_labels, axis.ravel(), bin_count) for axis in coordinates]
        offsets = np.stack(sums, 1) / counts[:, None]
        offsets[class_count] = [
            (brightness * axis).sum() / brightness.sum() for axis in coordinates
        ]
    return _ImageStatistics(areas, perimeters[:class_count], offsets)


def _compute_significant_offsets(centroid_offsets: np.ndarray) -> np.ndarray:
    """(N, C, 2) → the (C, 2) means over the images, with 0 for those that are not significant."""
    offsets = np.ma.masked_invalid(centroid_offsets)
    mean, count = offsets.mean(0), offsets.count(0)
    is_significant = abs(mean) * np.sqrt(count) > _MIN_STANDARD_ERRORS * offsets.std(0, ddof=1)
    return np.ma.filled(mean * (is_significant & (count >= 5)), 0)


def _find_lateral_pair(
    names: Sequence[str], areas: np.ndarray, y_offsets: np.ndarray, x_offsets: np.ndarray
) -> tuple[str, str] | None:
    """Find classes such as a left and a right lung, which a horizontal flip would swap."""
    for left in np.flatnonzero(x_offsets[:-1] < -_MIN_LATERAL_OFFSET).tolist():
        for right in np.flatnonzero(x_offsets[:-1] > _MIN_LATERAL_OFFSET).tolist():
            has_same_height = abs(y_offsets[left] - y_offsets[right]) < _MIN_CLASS_OFFSET
            if has_same_height and 2 / 3 < areas[left] / areas[right] < 3 / 2:
                return names[left], names[right]
    return None
