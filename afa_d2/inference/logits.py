"""Low-resolution logits that are upsampled bilinearly to the image size on demand.

Values are NumPy arrays, or tensors on any device. PyTorch is imported only for tensors, so ONNX
inference does not need it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..data import LabelSpace
from ..utils.errors import UserError

Array = Any  # np.ndarray or torch.Tensor
Window = tuple[slice, slice]

# The uint16 value of a confidence of 1.
CONFIDENCE_SCALE = 65535
# Values upsampled per chunk: cache-sized on a CPU, and larger on a GPU for fewer kernel launches.
_CPU_CHUNK_VALUES = 1 << 18
_GPU_CHUNK_VALUES = 1 << 26
_MIN_CHUNK_LENGTH = 16


@dataclass(frozen=True)
class Logits:
    """The network output for one (H, W) image, at the network's output resolution (h, w).

    Attributes:
        values: (K, h, w) logits, or (1, h, w) probabilities from a boundary model.
        row_coordinates: (H,) fractional row in ``values`` of each image row.
        column_coordinates: (W,) fractional column in ``values`` of each image column.
    """

    values: Array
    row_coordinates: np.ndarray
    column_coordinates: np.ndarray

    @classmethod
    def from_values(
        cls, values: Array, size: Sequence[int] = (), valid_fractions: Sequence[float] = (1, 1)
    ) -> "Logits":
        """Map an image onto ``values``, as ``F.interpolate`` does without ``align_corners``.

        Args:
            values: (K, h, w).
            size: the image's (H, W). The default is (h, w).
            valid_fractions: the fractions of h and w that the image covers. The rest is padding.
        """
        source_height, source_width = values.shape[1:]
        height, width = size or (source_height, source_width)
        height_fraction, width_fraction = valid_fractions
        rows = _compute_source_coordinates(source_height * height_fraction, height)
        columns = _compute_source_coordinates(source_width * width_fraction, width)
        return cls(values, rows, columns)

    @property
    def size(self) -> tuple[int, int]:
        """The image's (H, W)."""
        return len(self.row_coordinates), len(self.column_coordinates)

    @property
    def is_on_cpu(self) -> bool:
        return getattr(self.values, "is_cpu", True)

    def __getitem__(self, window: Window) -> "Logits":
        """Crop to a ``window`` of image pixels, without copying ``values``."""
        row_slice, column_slice = window
        values, rows = _crop_axis(self.values, 1, self.row_coordinates[row_slice])
        values, columns = _crop_axis(values, 2, self.column_coordinates[column_slice])
        return Logits(values, rows, columns)

    def upsample(self) -> Array:
        """Return the (K, H, W) values at the image size, possibly as a view of ``values``."""
        full_width = _interpolate_axis(self.values, 2, self.column_coordinates)
        return _interpolate_axis(full_width, 1, self.row_coordinates)

    def average_with(self, other: "Logits") -> Array:
        """Return the (K, H, W) mean of both upsampled values, of the array type of ``values``."""
        other_values = other.upsample()
        if _get_array_module(other_values) is not _get_array_module(self.values):
            other_values = convert_like(_convert_to_numpy(other_values), self.values)
        return (self.upsample() + other_values) / 2

    def compute_edge_probabilities(self) -> np.ndarray:
        """Return a boundary model's (H, W) float32 edge probabilities."""
        return self._reduce_in_chunks(lambda chunk: chunk[0], np.float32)

    def compute_confidence(self, is_softmax: bool) -> np.ndarray:
        """Return the top class's probability times `CONFIDENCE_SCALE`, as (H, W) uint16.

        Args:
            is_softmax: whether probabilities are the softmax of the logits, not their sigmoid.
        """
        array_module = _get_array_module(self.values)

        def reduce_chunk(chunk: Array) -> Array:
            max_logits = array_module.amax(chunk, 0)
            with np.errstate(over="ignore"):
                if is_softmax:
                    inverse_probability = array_module.exp(chunk - max_logits).sum(0)
                else:
                    inverse_probability = 1 + array_module.exp(-max_logits)
            return (CONFIDENCE_SCALE / inverse_probability).round()

        return self._reduce_in_chunks(reduce_chunk, np.uint16)

    def compute_labels(self, label_space: LabelSpace) -> np.ndarray:
        """Return the (H, W) argmax of the upsampled logits, without allocating (K, H, W)."""
        if len(self.values) != len(label_space):
            raise UserError(
                f"The model has {len(self.values)} classes, but the dataset has "
                f"{len(label_space)}. Use a model that was trained on the dataset's classes."
            )
        dtype = label_space.dtype
        if not self.is_on_cpu:
            return self._reduce_in_chunks(lambda chunk: chunk.argmax(0).short(), dtype)
        self._check_finite()
        rows, columns = self.row_coordinates, self.column_coordinates
        if _are_consecutive(rows) and _are_consecutive(columns):
            return _compute_argmax(_convert_to_numpy(self.upsample())).astype(dtype)
        return _compute_upsampled_argmax(_convert_to_numpy(self.values), rows, columns, dtype)

    def _reduce_in_chunks(self, reduce_chunk: Callable[[Array], Array], dtype: Any) -> np.ndarray:
        """Upsample a few rows at a time, and map each (K, rows, W) chunk to (rows, W)."""
        self._check_finite()
        height, width = self.size
        result = np.empty((height, width), dtype)
        chunk_values = _CPU_CHUNK_VALUES if self.is_on_cpu else _GPU_CHUNK_VALUES
        row_count = max(chunk_values // (len(self.values) * width), _MIN_CHUNK_LENGTH)
        for top in range(0, height, row_count):
            rows = slice(top, top + row_count)
            reduced = reduce_chunk(self[rows, :].upsample())
            result[rows] = _convert_to_numpy(reduced)
        return result

    def _check_finite(self) -> None:
        with np.errstate(invalid="ignore", over="ignore"):
            is_finite = _get_array_module(self.values).isfinite(self.values.sum())
        if not is_finite:
            raise UserError(
                "The model's output is not finite. If it overflowed in float16, pass "
                "MODEL.PRECISION float32; otherwise its weights are corrupt."
            )


def convert_like(array: np.ndarray, reference: Array) -> Array:
    """Convert a NumPy array to the array type and the device of another array.

    Args:
        array: of any shape. It keeps its shape and dtype.
        reference: a NumPy array or a tensor.
    """
    if isinstance(reference, np.ndarray):
        return array
    tensor = _get_array_module(reference).from_numpy(array)
    return tensor.to(reference.device, non_blocking=True)


def stack_arrays(arrays: list[Array]) -> Array:
    """Stack NumPy arrays or tensors along a new first axis."""
    return _get_array_module(arrays[0]).stack(arrays)


def _convert_to_numpy(values: Array) -> np.ndarray:
    return values if isinstance(values, np.ndarray) else values.cpu().numpy()


def _get_array_module(values: Array) -> Any:
    if isinstance(values, np.ndarray):
        return np
    import torch  # not at module level, since ONNX inference runs without PyTorch

    return torch


def _compute_source_coordinates(source_length: float, target_length: int) -> np.ndarray:
    coordinates = (np.arange(target_length) + 0.5) * (source_length / target_length) - 0.5
    return coordinates.round(9)  # so that integer coordinates are exact


def _index_axis(values: Array, axis: int, index: Any) -> Array:
    leading_axes = (slice(None),) * axis
    return values[(*leading_axes, index)]


def _slice_axis(values: Array, axis: int, start: int, stop: int) -> Array:
    return _index_axis(values, axis, slice(start, max(stop, 1)))


def _crop_axis(values: Array, axis: int, coordinates: np.ndarray) -> tuple[Array, np.ndarray]:
    """Return the part of ``values`` that ``coordinates`` sample, and the coordinates in it."""
    start = max(int(coordinates[0]), 0)
    stop = int(np.ceil(coordinates[-1])) + 1
    return _slice_axis(values, axis, start, stop), coordinates - start


def _are_consecutive(coordinates: np.ndarray) -> bool:
    """Return whether ``coordinates`` are consecutive integers, which need no interpolation."""
    return np.array_equal(coordinates, int(coordinates[0]) + np.arange(len(coordinates)))


def _interpolate_axis(values: Array, axis: int, coordinates: np.ndarray) -> Array:
    """Sample (K, h, w) ``values`` linearly at ``coordinates`` along ``axis``, which is 1 or 2."""
    if _are_consecutive(coordinates):
        return _slice_axis(values, axis, int(coordinates[0]), int(coordinates[-1]) + 1)

    def gather_values(indices: np.ndarray) -> Array:
        clipped = indices.clip(0, values.shape[axis] - 1)
        return _index_axis(values, axis, convert_like(clipped, values))

    lower_indices = np.floor(coordinates).astype(np.int64)
    weights = (coordinates - lower_indices).astype(np.float32)
    if axis == 1:
        weights = weights[:, None]
    lower = gather_values(lower_indices)
    # lower + (upper - lower) * weights, in place to avoid temporaries.
    result = gather_values(lower_indices + 1)
    result -= lower
    result *= convert_like(weights, values)
    result += lower
    return result


def _compute_argmax(values: np.ndarray) -> np.ndarray:
    """Return ``values.argmax(0)``, which NumPy vectorizes only if axis 0 is contiguous."""
    if values.strides[0] == values.itemsize:
        return np.moveaxis(values, 0, -1).argmax(-1)
    # Of the maxima, the first has the largest reversed index.
    last_index = len(values) - 1
    reversed_indices = np.arange(last_index, -1, -1).astype(np.min_scalar_type(last_index))
    broadcast_shape = (-1,) + (1,) * (values.ndim - 1)
    is_max = values == values.max(0)
    return last_index - (is_max * reversed_indices.reshape(broadcast_shape)).max(0)


def _compute_upsampled_argmax(
    values: np.ndarray, row_coordinates: np.ndarray, column_coordinates: np.ndarray, dtype: Any
) -> np.ndarray:
    """Return the (H, W) argmax of the bilinearly upsampled (K, h, w) ``values``.

    A class that is the argmax at all four corners of an interpolation cell is the argmax inside it,
    so only the cells on class boundaries are interpolated.
    """
    corners = np.pad(_compute_argmax(values).astype(dtype), 1, "edge")
    rows = _AxisCells(row_coordinates, values.shape[1])
    columns = _AxisCells(column_coordinates, values.shape[2])
    top_left = corners[:-1, :-1]
    labels = top_left.take(columns.cell_indices, 1).take(rows.cell_indices, 0)

    is_mixed = top_left != corners[1:, :-1]
    is_mixed |= top_left != corners[:-1, 1:]
    is_mixed |= top_left != corners[1:, 1:]
    mixed_ys, mixed_xs = np.nonzero(is_mixed & rows.has_pixels[:, None] & columns.has_pixels)
    values_per_cell = len(values) * len(rows.pixel_indices) * len(columns.pixel_indices)
    cell_count = max(_CPU_CHUNK_VALUES // values_per_cell, _MIN_CHUNK_LENGTH)
    for start in range(0, len(mixed_ys), cell_count):
        ys = mixed_ys[start : start + cell_count]
        xs = mixed_xs[start : start + cell_count]
        # The layout is (K, rows, columns, cells), since NumPy's loops are fastest on the last axis.
        corner_ys = rows.endpoints[:, ys]
        left_xs, right_xs = columns.endpoints[:, xs]
        left = np.ascontiguousarray(values[:, corner_ys, left_xs])[:, :, None]
        right = np.ascontiguousarray(values[:, corner_ys, right_xs])[:, :, None]
        edges = left + (right - left) * columns.weights.take(xs, 1)
        top, bottom = edges[:, :1], edges[:, 1:]
        interior = (bottom - top) * rows.weights.take(ys, 1)[:, None]
        interior += top
        row_offsets = rows.pixel_indices.take(ys, 1)[:, None] * len(column_coordinates)
        labels.put(row_offsets + columns.pixel_indices.take(xs, 1), _compute_argmax(interior))
    return labels


class _AxisCells:
    """The n + 1 interpolation intervals (cells) before, between and after n values on one axis.

    P is the largest number of image pixels in one cell.

    Attributes:
        cell_indices: (pixels,) each image pixel's cell.
        endpoints: (2, cells) indices of the values at the start and the end of each cell.
        has_pixels: (cells,) bool.
        pixel_indices: (P, cells) each cell's image pixels, padded by repeating the last.
        weights: (P, cells) the distances of those pixels from the start of their cell.
    """

    def __init__(self, coordinates: np.ndarray, value_count: int) -> None:
        cells = np.arange(value_count + 1)
        self.cell_indices = np.floor(coordinates).astype(int) + 1
        self.endpoints = np.stack([cells - 1, cells]).clip(0, value_count - 1)
        pixel_counts = np.bincount(self.cell_indices, minlength=value_count + 1)
        self.has_pixels = pixel_counts > 0
        stops = pixel_counts.cumsum()
        starts = stops - pixel_counts
        offsets = np.arange(pixel_counts.max())[:, None]
        self.pixel_indices = np.minimum(starts + offsets, stops - 1)
        self.weights = (coordinates[self.pixel_indices] - (cells - 1)).astype(np.float32)
