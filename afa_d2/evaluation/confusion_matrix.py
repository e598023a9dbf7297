"""Confusion matrices and the counts that are derived from them.

A confusion matrix of K classes holds (K, K + 1) pixel counts. Rows are ground-truth classes and
columns are predicted classes. The last column counts predictions that are not a valid class index.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np


class SparseConfusion(NamedTuple):
    """The non-zero entries of one image's confusion matrix.

    Attributes:
        flat_indices: (E,) indices into the flattened (K, K + 1) matrix.
        counts: (E,) pixel counts.
    """

    flat_indices: np.ndarray
    counts: np.ndarray

    def compute_error_rate(self, num_classes: int) -> float:
        """Return the fraction of labelled pixels that are misclassified."""
        ground_truth, prediction = np.divmod(self.flat_indices, num_classes + 1)
        error_count = self.counts[ground_truth != prediction].sum()
        return float(error_count / max(self.counts.sum(), 1))


class ClassCounts(NamedTuple):
    """True positives, false positives and false negatives, each of shape (K,)."""

    tp: np.ndarray
    fp: np.ndarray
    fn: np.ndarray


def count_confusion(
    ground_truth: np.ndarray, prediction: np.ndarray, num_classes: int
) -> SparseConfusion:
    """Compute the confusion matrix of one image.

    Args:
        ground_truth: (H, W) labels. Pixels with a value >= K are ignored.
        prediction: (H, W) labels. A value >= K counts as a false negative.
        num_classes: K.
    """
    ground_truth = ground_truth.ravel()
    prediction = prediction.ravel()
    run_starts, run_lengths = find_runs(ground_truth, prediction)
    rows = np.minimum(ground_truth[run_starts].astype(int), num_classes)
    columns = np.minimum(prediction[run_starts].astype(int), num_classes)
    column_count = num_classes + 1
    counts = np.bincount(rows * column_count + columns, weights=run_lengths)
    counts = counts[: num_classes * column_count]  # Row K holds the ignored pixels.
    flat_indices = np.flatnonzero(counts)
    return SparseConfusion(flat_indices, counts[flat_indices].astype(np.int64))


def find_runs(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the runs in which both arrays are constant.

    Label maps have about a hundred times fewer runs than pixels, so counting runs is faster.

    Args:
        first: (N,) values.
        second: (N,) values.

    Returns:
        The (R,) start indices and the (R,) lengths of the runs.
    """
    is_change = (first[1:] != first[:-1]) | (second[1:] != second[:-1])
    starts = np.append(0, np.flatnonzero(is_change) + 1)
    return starts, np.diff(starts, append=len(first))


def sum_confusions(confusions: Iterable[SparseConfusion], num_classes: int) -> np.ndarray:
    """Sum sparse confusion matrices into a dense (K, K + 1) matrix.

    Args:
        confusions: one matrix per image.
        num_classes: K.
    """
    matrix = np.zeros((num_classes, num_classes + 1), np.int64)
    for confusion in confusions:
        matrix.flat[confusion.flat_indices] += confusion.counts
    return matrix


def count_tp_fp_fn(matrix: np.ndarray) -> ClassCounts:
    """Return the per-class counts of a (K, K + 1) confusion matrix."""
    tp = matrix.diagonal()
    fp = matrix[:, :-1].sum(axis=0) - tp
    fn = matrix.sum(axis=1) - tp
    return ClassCounts(tp, fp, fn)


def compute_percentage(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return ``100 * numerator / denominator``, which is NaN for 0 / 0.

    Args:
        numerator: counts of any shape.
        denominator: counts of the same shape.
    """
    with np.errstate(invalid="ignore"):
        return 100 * np.true_divide(numerator, denominator)


def nanmean(values: np.ndarray) -> float:
    """Return the mean of the values that are not NaN, or NaN if there are none.

    Unlike ``np.nanmean``, this does not warn when every value is NaN.
    """
    defined_values = values[~np.isnan(values)]
    return float(defined_values.mean()) if defined_values.size else float("nan")
