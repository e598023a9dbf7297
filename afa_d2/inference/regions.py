"""Extraction of a label map's connected regions as polygons along pixel edges."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np


class Region(NamedTuple):
    """A 4-connected region of one class.

    Attributes:
        label: the class index.
        geometry: a GeoJSON polygon, whose rings are the exterior and then the holes.
    """

    label: int
    geometry: dict[str, Any]


def extract_regions(
    labels: np.ndarray, mask: np.ndarray, transform: Any = None
) -> Iterator[Region]:
    """Yield each region of a label map.

    Args:
        labels: (H, W) class indices.
        mask: (H, W) bool, true for the pixels to include.
        transform: a ``rasterio.Affine`` for the vertices. By default they are the x and y of pixel
            corners.
    """
    from rasterio import Affine  # slow to import
    from rasterio.features import shapes

    if transform is None:
        transform = Affine.identity()
    for geometry, value in shapes(labels, mask, transform=transform):
        yield Region(int(value), geometry)
