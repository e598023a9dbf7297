"""Non-maximum suppression across edges, as Dollár's structured edge toolbox defines it."""

import cv2
import numpy as np
from scipy.ndimage import map_coordinates

# The radius of the triangle filter that smooths the map before edge orientations are estimated.
_ORIENTATION_RADIUS = 4
# A pixel is kept if its probability times this is at least that of each neighbor.
_SUPPRESSION_MULTIPLIER = 1.01
_BORDER_WIDTH = 5


def suppress_non_maxima(probabilities: np.ndarray, radius: int) -> np.ndarray:
    """Keep the pixels that are local maxima along their edge's normal.

    Args:
        probabilities: (H, W) edge probabilities in [0, 1].
        radius: how many pixels are compared in each direction along the normal.

    Returns:
        (H, W) uint8 in 0-255, attenuated linearly over the outer five pixels.
    """
    probabilities = probabilities.astype(np.float32)
    height, width = probabilities.shape
    suppressed = np.zeros((height, width), np.uint8)
    if min(height, width) < 3:  # every pixel is on the border
        return suppressed
    rows, columns = np.nonzero(probabilities >= 0.5 / 255)
    angles = _compute_normal_angles(probabilities, rows, columns)
    for distance in range(1, radius + 1):
        for offset in (distance, -distance):
            y = (rows + offset * np.sin(angles)).clip(0, height - 1.001)
            x = (columns + offset * np.cos(angles)).clip(0, width - 1.001)
            neighbors = map_coordinates(probabilities, (y, x), order=1)
            is_maximum = _SUPPRESSION_MULTIPLIER * probabilities[rows, columns] >= neighbors
            rows = rows[is_maximum]
            columns = columns[is_maximum]
            angles = angles[is_maximum]
    maxima = probabilities[rows, columns]
    for positions, length in ((rows, height), (columns, width)):
        border_distances = np.minimum(positions, length - 1 - positions)
        maxima = maxima * np.minimum(border_distances / _BORDER_WIDTH, 1)
    suppressed[rows, columns] = np.floor(255 * maxima + 0.5)
    return suppressed


def _compute_normal_angles(
    probabilities: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Return the edge normal's angle in [0, π) at the given pixels, from second derivatives."""
    half_width = _ORIENTATION_RADIUS + 1
    kernel = (half_width - np.abs(np.arange(1 - half_width, half_width))) / half_width**2
    smoothed = cv2.sepFilter2D(probabilities, -1, kernel, kernel, borderType=cv2.BORDER_REFLECT)
    dy, dx = np.gradient(smoothed)
    dxx = np.gradient(dx, axis=1)[rows, columns]
    dyy, dxy = (derivative[rows, columns] for derivative in np.gradient(dy))
    with np.errstate(divide="ignore", invalid="ignore"):
        angles = np.arctan(-np.sign(dxy) * dyy / (dxx + 1e-5))
    return np.nan_to_num(angles) % np.pi
