"""Precision-recall counts of a boundary map, and the ODS, OIS and AP that follow from them."""

import math
from typing import NamedTuple

import numpy as np

THRESHOLDS = np.arange(1, 100) / 100

_INTERPOLATION_STEPS = 100  # between adjacent thresholds, as in the official benchmark


def count_matches(
    probabilities: np.ndarray, ground_truth: np.ndarray, tolerance: float
) -> np.ndarray:
    """Compute the benchmark's counts for one image.

    Args:
        probabilities: (H, W) edge probabilities in [0, 1].
        ground_truth: (A, H, W) bool, one boundary map per annotator.
        tolerance: the maximum distance between matched pixels, as a fraction of the diagonal.

    Returns:
        (99, 4), one row per threshold. The columns count the matched ground-truth pixels, all
        ground-truth pixels, the matched predicted pixels and all predicted pixels.
    """
    # These modules import Numba, which is slow to import.
    from ...inference.thinning import thin_prefixes
    from .matching import match_boundaries

    radius = tolerance * math.hypot(*probabilities.shape)
    margin = int(radius) + 1
    probabilities = np.pad(probabilities, margin)
    ground_truth = np.pad(ground_truth, [(0, 0), (margin, margin), (margin, margin)])
    height, width = probabilities.shape

    # In descending order of probability, each threshold selects a prefix of the pixels.
    pixel_indices = np.flatnonzero(probabilities >= THRESHOLDS[0])
    descending_order = np.argsort(-probabilities.flat[pixel_indices], kind="stable")
    pixel_indices = pixel_indices[descending_order]
    prefix_lengths = np.searchsorted(-probabilities.flat[pixel_indices], -THRESHOLDS, side="right")
    # Thresholds that select the same pixels are evaluated once.
    prefix_lengths, prefix_by_threshold = np.unique(prefix_lengths, return_inverse=True)

    is_predicted = thin_prefixes(pixel_indices, prefix_lengths, height, width)
    matches = match_boundaries(pixel_indices, is_predicted, ground_truth, radius)
    ground_truth_counts = np.full_like(matches.ground_truth, np.count_nonzero(ground_truth))
    predicted_counts = np.count_nonzero(is_predicted, axis=1)
    counts = np.column_stack(
        [matches.ground_truth, ground_truth_counts, matches.predicted, predicted_counts]
    )
    return counts[prefix_by_threshold]


class OperatingPoint(NamedTuple):
    """A point of a precision-recall curve, with its threshold and F-measure."""

    threshold: float
    recall: float
    precision: float
    f: float


class PrecisionRecall(NamedTuple):
    """Recall and precision of the same shape. For a curve, that is (99,), one per threshold."""

    recall: np.ndarray
    precision: np.ndarray

    @classmethod
    def from_counts(cls, counts: np.ndarray) -> "PrecisionRecall":
        """Compute recall and precision from the (..., 4) counts of `count_matches`."""
        recall = _divide_or_zero(counts[..., 0], counts[..., 1])
        precision = _divide_or_zero(counts[..., 2], counts[..., 3])
        return cls(recall, precision)

    @property
    def f(self) -> np.ndarray:
        """The F-measure."""
        return _divide_or_zero(2 * self.precision * self.recall, self.precision + self.recall)

    def find_best_point(self) -> OperatingPoint:
        """Return the point of maximum F-measure on the linearly interpolated curve."""
        dense_curve = PrecisionRecall(_interpolate(self.recall), _interpolate(self.precision))
        best_index = dense_curve.f.argmax()
        return OperatingPoint(
            threshold=_interpolate(THRESHOLDS)[best_index],
            recall=dense_curve.recall[best_index],
            precision=dense_curve.precision[best_index],
            f=dense_curve.f[best_index],
        )

    def compute_average_precision(self) -> float:
        """Return the area under the curve at recall steps of 0.01, with no monotone envelope."""
        recall, first_indices = np.unique(self.recall, return_index=True)
        if len(recall) < 2:
            return 0.0
        recall_grid = np.arange(101) / 100
        precision = np.interp(recall_grid, recall, self.precision[first_indices], left=0, right=0)
        return precision.sum() / 100


def compute_ois_point(counts: np.ndarray) -> PrecisionRecall:
    """Return the OIS recall and precision of (images, 99, 4) counts, as scalars.

    The counts are summed over the images, each at the threshold that maximises its F-measure.
    """
    best_threshold_indices = PrecisionRecall.from_counts(counts).f.argmax(axis=1)
    best_counts = counts[np.arange(len(counts)), best_threshold_indices]
    return PrecisionRecall.from_counts(best_counts.sum(axis=0))


def _interpolate(values: np.ndarray) -> np.ndarray:
    """Sample the line between each pair of adjacent values, including both endpoints."""
    weights = np.linspace(0, 1, _INTERPOLATION_STEPS)
    return (values[:-1, None] * (1 - weights) + values[1:, None] * weights).ravel()


def _divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide counts or rates, where 0 / 0 is 0."""
    return numerator / np.where(denominator == 0, 1, denominator)
