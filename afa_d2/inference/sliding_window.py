"""Sliding-window inference with linear blending, for images too large for one forward pass."""

import math
from collections.abc import Callable, Iterator
from enum import Enum, auto
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from .logits import Array, Logits, Window, convert_like


class _Blend(Enum):
    FADE_IN = auto()  # overlaps the previous tile
    NONE = auto()
    FADE_OUT = auto()  # overlaps the next tile


class _Segment(NamedTuple):
    """A range of a tile's rows or columns, in image coordinates."""

    start: int
    stop: int
    blend: _Blend

    def get_slice(self, origin: int = 0) -> slice:
        return slice(self.start - origin, self.stop - origin)

    def compute_weights(self) -> np.ndarray:
        length = self.stop - self.start
        if self.blend is _Blend.NONE:
            return np.ones(length, np.float32)
        ramp = (np.arange(length, dtype=np.float32) + 0.5) / length
        return ramp if self.blend is _Blend.FADE_IN else ramp[::-1]


def predict_sliding_window(
    predict_tile: Callable[[np.ndarray], Logits],
    image: np.ndarray,
    tile_size: int,
    alignment: int = 1,
) -> Iterator[tuple[Window, Logits]]:
    """Predict an image in overlapping tiles.

    Adjacent tiles overlap by ``tile_size / 8``, rounded up to a multiple of ``alignment``. Only the
    overlaps are upsampled and kept in memory between tiles.

    Args:
        predict_tile: maps an (h, w, C) tile to its logits.
        image: (H, W, C).
        tile_size: the largest height and width of a tile.
        alignment: tiles start at multiples of this, unless it exceeds ``tile_size / 2``.

    Yields:
        Windows that partition the image, each with its blended logits.
    """
    if 2 * alignment > tile_size:
        alignment = 1
    overlap = math.ceil(tile_size // 8 / alignment) * alignment
    height, width = image.shape[:2]
    row_ranges = _compute_tile_ranges(height, tile_size, overlap, alignment)
    column_ranges = _compute_tile_ranges(width, tile_size, overlap, alignment)
    # The weighted logits of each overlap that a later tile adds to, by its top left pixel.
    partial_sums: dict[tuple[int, int], Array] = {}
    for tile_rows, tile_columns in product(row_ranges, column_ranges):
        tile_logits = predict_tile(image[tile_rows, tile_columns])
        row_segments = _split_into_segments(tile_rows, height, overlap)
        column_segments = _split_into_segments(tile_columns, width, overlap)
        for rows, columns in product(row_segments, column_segments):
            window_in_tile = rows.get_slice(tile_rows.start), columns.get_slice(tile_columns.start)
            logits = tile_logits[window_in_tile]
            blends = {rows.blend, columns.blend}
            if blends != {_Blend.NONE}:
                weights = np.outer(rows.compute_weights(), columns.compute_weights())
                weights = convert_like(weights, logits.values)
                top_left = rows.start, columns.start
                weighted_sum = logits.upsample() * weights + partial_sums.pop(top_left, 0)
                if _Blend.FADE_OUT in blends:
                    partial_sums[top_left] = weighted_sum
                    continue
                logits = Logits.from_values(weighted_sum)
            yield (rows.get_slice(), columns.get_slice()), logits


def _split_into_segments(tile_range: slice, image_length: int, overlap: int) -> list[_Segment]:
    start, stop = tile_range.start, tile_range.stop
    interior_start = start + overlap if start > 0 else start
    interior_stop = stop - overlap if stop < image_length else stop
    segments = [
        _Segment(start, interior_start, _Blend.FADE_IN),
        _Segment(interior_start, interior_stop, _Blend.NONE),
        _Segment(interior_stop, stop, _Blend.FADE_OUT),
    ]
    return [segment for segment in segments if segment.start < segment.stop]


def _compute_tile_ranges(length: int, tile_size: int, overlap: int, alignment: int) -> list[slice]:
    """Return the fewest overlapping ranges, of nearly equal size, that cover ``length``."""
    if length <= tile_size:
        return [slice(0, length)]
    block_count = math.ceil((length - overlap) / alignment)
    max_blocks_per_tile = (tile_size - overlap) // alignment
    tile_count = math.ceil(block_count / max_blocks_per_tile)
    starts = [index * block_count // tile_count * alignment for index in range(tile_count + 1)]
    return [slice(start, min(stop + overlap, length)) for start, stop in pairwise(starts)]
