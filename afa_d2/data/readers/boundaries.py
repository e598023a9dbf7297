"""Reading boundary ground truth and boundary maps, from BSDS-style .mat files or images."""

from pathlib import Path
from typing import Any

import numpy as np

from ...utils.errors import UserError
from ..label_space import LabelSpace
from .images import open_file, read_pil_pixels, read_raster_pixels
from .labels import Record
from .rasters import Raster

BOUNDARY = LabelSpace(("background", "boundary"), ((0, 0, 0), (255, 255, 255)))


def read_annotations(path: str | Path) -> np.ndarray:
    """Return (A, H, W) bool: each annotator's boundaries in a .mat file's ``groundTruth`` cell."""
    try:
        cells = read_mat(path)["groundTruth"].ravel()
        return np.stack([cell["Boundaries"][0, 0] for cell in cells]) > 0
    except (IndexError, KeyError, ValueError) as error:
        raise UserError(
            f"{path} is not BSDS-style ground truth: {error}. Unpack it again."
        ) from error


def read_boundary_labels(record: Record, edge_threshold: int, weak_edge_label: int) -> np.ndarray:
    """Return (H, W) uint8 labels from the fraction of annotators who marked each pixel.

    Args:
        record: its "sem_seg_file_name" is a .mat file or an image of that fraction.
        edge_threshold: the minimum fraction, scaled to 0-255, that is class 1.
        weak_edge_label: the label of nonzero fractions below ``edge_threshold``.
    """
    path = record["sem_seg_file_name"]
    if is_mat(path):
        agreement = np.rint(255 * read_annotations(path).mean(0))
    else:
        agreement = read_boundary_map(path) * 255
    labels = np.zeros(agreement.shape, np.uint8)
    labels[agreement > 0] = weak_edge_label
    labels[agreement >= edge_threshold] = 1
    return labels


def read_boundary_map(path: str | Path) -> np.ndarray:
    """Return (H, W) float64 in [0, 1], from an 8- or 16-bit greyscale image or a .mat file."""
    if is_mat(path):
        return _read_mat_boundary_map(path)
    file = open_file(path)
    pixels = read_raster_pixels(file) if isinstance(file, Raster) else read_pil_pixels(file)
    pixels = pixels[..., :3]
    remedy = "Save the edge probability as an 8- or 16-bit greyscale image."
    if (pixels != pixels[..., :1]).any():
        raise UserError(f"{path} is in colour. {remedy}")
    if pixels.dtype.kind == "f":
        raise UserError(f"{path} has {pixels.dtype} pixels. {remedy}")
    return pixels[..., 0] / (255 if pixels.dtype == np.uint8 else 65535)


def is_mat(path: str | Path) -> bool:
    return Path(path).suffix.lower() == ".mat"


def read_mat(path: str | Path) -> dict[str, Any]:
    """Return the variables of a MATLAB file by name."""
    from scipy.io import loadmat  # slow to import

    try:
        variables = loadmat(path)
    except Exception as error:  # SciPy raises many exception types for corrupt files
        raise UserError(f"Cannot read {path}: {error}. It must be MATLAB v7 or older.") from error
    return {name: value for name, value in variables.items() if not name.startswith("__")}


def _read_mat_boundary_map(path: str | Path) -> np.ndarray:
    variables = read_mat(path)
    if "ucm2" in variables:  # stored at (2H + 1, 2W + 1), with the edges between pixels
        variables = {"ucm2": variables["ucm2"][2::2, 2::2]}
    maps = [array for array in variables.values() if array.ndim == 2 and array.dtype.kind in "fiub"]
    expected = "one H×W array, such as `img`, with values from 0 to 1"
    if len(maps) != 1:
        raise UserError(f"{path} must contain {expected}, but has {len(maps)} such arrays.")
    (boundary_map,) = maps
    if not ((boundary_map >= 0) & (boundary_map <= 1)).all():
        raise UserError(
            f"{path} must contain {expected}, but has values from {boundary_map.min()} to "
            f"{boundary_map.max()}."
        )
    return boundary_map.astype(np.float64)
