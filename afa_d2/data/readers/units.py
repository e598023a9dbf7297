"""Detecting an image whose values are in other units than those of ``INPUT.RANGES``."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...utils.errors import UserError

logger = logging.getLogger(__name__)

# The check reads at most this many rows and columns.
SAMPLE_SIZE = 128
# A dark or saturated tile lies within this many widths of its band's range.
_MAX_DISTANCE_IN_WIDTHS = 3
# Fractions this many times smaller than a band's values have been normalized.
_NORMALIZATION_FACTOR = 100


@dataclass(frozen=True)
class _BandStatistics:
    """The 10th and 90th percentiles of a band's distinct values, and its training range."""

    low: float
    high: float
    has_fractions: bool
    expected_low: float
    expected_high: float

    @property
    def distance(self) -> float:
        """The gap between the two intervals; positive if they are disjoint."""
        return max(self.expected_low - self.high, self.low - self.expected_high)

    @property
    def has_other_units(self) -> bool:
        if self.distance > _MAX_DISTANCE_IN_WIDTHS * (self.expected_high - self.expected_low):
            return True
        magnitude = max(abs(self.low), abs(self.high))
        is_far_below = magnitude * _NORMALIZATION_FACTOR < self.expected_low
        is_unit_interval = self.low >= 0 and self.high <= 1
        is_normalized = is_unit_interval and self.expected_high >= _NORMALIZATION_FACTOR
        return self.has_fractions and (is_far_below or is_normalized)


def compute_sample_strides(size: Sequence[int]) -> tuple[int, int]:
    """Return the row and column strides that leave at most `SAMPLE_SIZE` of each."""
    return math.ceil(size[0] / SAMPLE_SIZE), math.ceil(size[1] / SAMPLE_SIZE)


def check_units(pixels: np.ndarray, ranges: Sequence[Sequence[float]], name: object) -> None:
    """Raise `UserError` if every band that varies is on another scale than its range.

    Empty and constant images pass. So do dark and saturated ones, which lie just outside
    ``ranges``; those are logged, since clipping removes most of their contrast.

    Args:
        pixels: (H, W, C), masked or NaN where there is no data.
        ranges: (C, 2), each band's ``INPUT.RANGES``; empty for no check.
        name: of the image, for the message.
    """
    row_stride, column_stride = compute_sample_strides(pixels.shape)
    sample = pixels[::row_stride, ::column_stride]
    bands = []
    for index, (expected_low, expected_high) in enumerate(ranges):
        values = np.ma.compressed(sample[..., index]).astype(np.float64)
        # Distinct values without the extremes, so that an undeclared fill value has no weight.
        values = np.unique(values[np.isfinite(values)])[1:-1]
        if values.size:
            low, high = np.quantile(values, [0.1, 0.9])
            has_fractions = bool((values % 1).any())
            bands.append(_BandStatistics(low, high, has_fractions, expected_low, expected_high))
    if not bands or not all(band.has_other_units or band.distance > 0 for band in bands):
        return
    first_band = bands[0]
    message = (
        f"{name} has values of about {first_band.low:.4g} to {first_band.high:.4g} in a band where "
        f"the model was trained on {first_band.expected_low:g} to {first_band.expected_high:g}."
    )
    if all(band.has_other_units for band in bands):
        raise UserError(
            f"{message} Convert it to those units, or set INPUT.RANGES to the image's range."
        )
    logger.warning("%s Values outside INPUT.RANGES are clipped; check the image's units.", message)
