"""Per-tile class centroids, for class-uniform sampling."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ..utils.distributed import map_across_ranks
from .catalog import Record
from .disk_cache import load_or_compute_array
from .readers.labels import read_labels


def compute_class_centroids(records: Sequence[Record], tile_size: int) -> np.ndarray:
    """Return the centroid of each class in each complete tile. Every rank must call this.

    Args:
        records: labelled records from `load_records`.
        tile_size: the edge length of the square tiles, in pixels.

    Returns:
        (M, 4) int32, with the columns record index, label, row and column.
    """

    def compute_array() -> np.ndarray:
        compute_centroids = partial(_compute_record_centroids, tile_size=tile_size)
        results = map_across_ranks(compute_centroids, records, "Finding centroids")
        rows = [(index, *row) for index, centroids in enumerate(results) for row in centroids]
        return np.array(rows, np.int32).reshape(-1, 4)

    return load_or_compute_array(f"centroids-{tile_size}", records, compute_array)


def _compute_record_centroids(record: Record, tile_size: int) -> list[tuple[int, int, int]]:
    """Return a (label, row, column) for each class in each tile."""
    labels = read_labels(record | {"skip_filtering": True})
    num_classes = len(record["label_space"])
    positions = np.arange(tile_size)
    centroids = []
    for top in range(0, labels.shape[0] - tile_size + 1, tile_size):
        for left in range(0, labels.shape[1] - tile_size + 1, tile_size):
            tile = labels[top : top + tile_size, left : left + tile_size]
            # Ignored pixels become the label K, whose histogram is discarded.
            offsets = np.minimum(tile, num_classes).astype(np.intp) * tile_size
            row_counts = _compute_histograms(offsets + positions[:, None], num_classes)
            column_counts = _compute_histograms(offsets + positions, num_classes)
            areas = row_counts.sum(1)
            for label in np.flatnonzero(areas):
                row = row_counts[label] @ positions // areas[label]
                column = column_counts[label] @ positions // areas[label]
                centroids.append((int(label), top + row, left + column))
    return centroids


def _compute_histograms(bins: np.ndarray, num_classes: int) -> np.ndarray:
    """Return (K, T) pixel counts, for (T, T) ``bins`` of ``label * T + position``."""
    tile_size = len(bins)
    counts = np.bincount(bins.ravel(), minlength=(num_classes + 1) * tile_size)
    return counts.reshape(-1, tile_size)[:num_classes]
