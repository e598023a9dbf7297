"""Reading and writing medical volumes in NIfTI and MetaImage files, as stacks of axial slices.

Every volume is reoriented to LPS: slices run from inferior to superior, rows from anterior to
posterior, and columns from the patient's right to left.
"""

import os
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...utils.errors import UserError
from ..label_space import LabelSpace
from .masks import convert_values_to_labels

VOLUME_SUFFIXES = frozenset({".mha", ".mhd", ".nii", ".nii.gz"})
MAX_VOXELS = 1 << 30
# Each modality's intensities between these percentiles of the volume are scaled to 0-255.
_WINDOW_PERCENTILES = (0.5, 99.5)
_AXIAL_ORIENTATION = "LPS"
# Training samples slices at random, and decoding a volume for each would dominate an iteration.
_VOLUME_CACHE_SIZE = 128


class Geometry(NamedTuple):
    """A volume's voxel grid in patient coordinates, in the x, y, z order of LPS orientation."""

    size: tuple[int, ...]
    spacing: tuple[float, ...]
    origin: tuple[float, ...]
    direction: tuple[float, ...]
    stored_orientation: str  # of the file, such as RAS

    def compute_corners(self) -> np.ndarray:
        """Return (4, 3) positions in millimetres: the first voxel, and the last along each axis."""
        edges = np.reshape(self.direction, (3, 3)) * self.spacing * (np.array(self.size) - 1)
        return self.origin + np.vstack([np.zeros(3), edges.T])


class Volume(NamedTuple):
    voxels: np.ndarray  # read-only: (Z, H, W, modalities) uint8 for a scan, (Z, H, W) for labels
    geometry: Geometry

    def get_rgb_slice(self, index: int) -> np.ndarray:
        """Return a scan's slice as (H, W, 3) uint8, cycling its modalities to fill the channels."""
        return self.voxels[index].take(range(3), axis=2, mode="wrap")


def is_volume(path: str | Path) -> bool:
    return str(path).lower().endswith(tuple(VOLUME_SUFFIXES))


def list_volume_files(path: Path) -> list[Path]:
    """Return ``path`` and, for a MetaImage header, the .raw file that usually has its voxels."""
    return [path, path.with_suffix(".raw")] if path.suffix.lower() == ".mhd" else [path]


def read_scan(path: str | Path) -> Volume:
    """Read a 3-D image, or a 4-D one of up to three modalities, windowed to 8 bits."""
    return _read_scan_cached(str(path), _get_file_signature(path))


def read_label_volume(path: str | Path, label_space: LabelSpace) -> Volume:
    """Read (Z, H, W) labels.

    Args:
        path: a 3-D volume.
        label_space: maps the stored values to labels.
    """
    return _read_label_volume_cached(str(path), _get_file_signature(path), label_space)


def write_label_volume(labels: np.ndarray, geometry: Geometry, path: Path) -> None:
    """Write labels on the voxel grid, and in the orientation, of their scan's file.

    Args:
        labels: (Z, H, W).
        geometry: of the scan.
        path: the output file, whose suffix selects the format.
    """
    sitk = _import_simple_itk()
    image = sitk.GetImageFromArray(labels)
    image.SetSpacing(geometry.spacing)
    image.SetOrigin(geometry.origin)
    image.SetDirection(geometry.direction)
    try:
        sitk.WriteImage(sitk.DICOMOrient(image, geometry.stored_orientation), str(path))
        # ITK does not report a short write, so the file is read back.
        written_image = sitk.DICOMOrient(sitk.ReadImage(str(path)), _AXIAL_ORIENTATION)
        written_labels = sitk.GetArrayFromImage(written_image)
    except RuntimeError as error:
        raise OSError(_format_itk_error(error)) from error
    if not np.array_equal(written_labels, labels):
        raise OSError("it does not read back as written")


def check_same_grid(
    actual: Geometry, expected: Geometry, name: object, reference_name: object
) -> None:
    """Raise `UserError` unless two voxel grids coincide to within half a voxel.

    Args:
        actual: the grid of the file to check.
        expected: the grid of the reference.
        name: of the file, for the message.
        reference_name: of the reference, for the message.
    """
    remedy = "Save it with the same size, spacing, origin and direction."
    if actual.size != expected.size:
        raise UserError(
            f"{name} has {actual.size} voxels, but {reference_name} has {expected.size}. {remedy}"
        )
    distance = np.linalg.norm(actual.compute_corners() - expected.compute_corners(), axis=1).max()
    if distance > max(expected.spacing) / 2:
        raise UserError(f"{name} lies up to {distance:.1f} mm from {reference_name}. {remedy}")


def _get_file_signature(path: str | Path) -> object:
    """Return a cache key that changes when the volume's files are modified."""
    stats = (os.stat(file) for file in list_volume_files(Path(path)) if file.exists())
    return tuple((stat.st_size, stat.st_mtime_ns) for stat in stats)


@lru_cache(_VOLUME_CACHE_SIZE)
def _read_scan_cached(path: str, signature: object) -> Volume:
    modalities, geometry = _read_modalities(path, max_modality_count=3)
    voxels = np.stack([_apply_intensity_window(values, path) for values in modalities], -1)
    return _create_read_only_volume(voxels, geometry)


@lru_cache(_VOLUME_CACHE_SIZE)
def _read_label_volume_cached(path: str, signature: object, label_space: LabelSpace) -> Volume:
    (values,), geometry = _read_modalities(path, max_modality_count=1)
    labels = convert_values_to_labels(values.reshape(-1, values.shape[2]), label_space, path)
    return _create_read_only_volume(labels.reshape(values.shape), geometry)


def _create_read_only_volume(voxels: np.ndarray, geometry: Geometry) -> Volume:
    voxels.flags.writeable = False
    return Volume(voxels, geometry)


def _apply_intensity_window(values: np.ndarray, path: str) -> np.ndarray:
    if not np.isfinite(values).all():
        raise UserError(f"{path} has NaN or infinite values. Replace them, with 0 for example.")
    low, high = np.percentile(values, _WINDOW_PERCENTILES).astype(np.float32)
    if low == high:  # nearly constant
        low, high = np.array([values.min(), values.max()], np.float32)
    scale = 255 / (high - low) if high > low else 0
    intensities = (values.astype(np.float32) - low) * scale
    return intensities.clip(0, 255).round().astype(np.uint8)


def _read_modalities(path: str, max_modality_count: int) -> tuple[list[np.ndarray], Geometry]:
    """Return each modality as (Z, H, W), and their common geometry."""
    sitk = _import_simple_itk()
    reader = sitk.ImageFileReader()
    reader.SetFileName(path)
    try:
        reader.ReadImageInformation()
        size = reader.GetSize()
        component_count = reader.GetNumberOfComponents()
        modality_count = component_count * int(np.prod(size[3:]))
        if len(size) not in (3, 4) or modality_count > max_modality_count:
            raise UserError(
                f"{path} has size {size} and {component_count} values per voxel. Labels must be a "
                "3-D volume; a scan may also be 4-D, with up to three modalities on the last axis."
            )
        if np.prod(size, dtype=float) * component_count > MAX_VOXELS:
            raise UserError(
                f"{path} has size {size}, which is over the limit of {MAX_VOXELS:,} voxels. "
                "Crop it."
            )
        image = reader.Execute()
        images = [image[:, :, :, index] for index in range(size[3])] if len(size) == 4 else [image]
        if component_count > 1:
            images = [
                sitk.VectorIndexSelectionCast(images[0], index) for index in range(modality_count)
            ]
        direction = images[0].GetDirection()
        orientation = sitk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(direction)
        images = [sitk.DICOMOrient(image, _AXIAL_ORIENTATION) for image in images]
    except RuntimeError as error:
        message = _format_itk_error(error)
        raise UserError(f"Cannot read {path}: {message} Replace the file.") from error
    geometry = Geometry(
        size=images[0].GetSize(),
        spacing=images[0].GetSpacing(),
        origin=images[0].GetOrigin(),
        direction=images[0].GetDirection(),
        stored_orientation=orientation,
    )
    return [sitk.GetArrayFromImage(image) for image in images], geometry


def _format_itk_error(error: RuntimeError) -> str:
    """Return ITK's message on one line, without its source file and line number."""
    return " ".join(str(error).split("\n", 1)[-1].split())


def _import_simple_itk() -> Any:
    try:
        import SimpleITK
    except ModuleNotFoundError as error:
        raise UserError("Medical volumes require SimpleITK: pip install SimpleITK") from error
    return SimpleITK
