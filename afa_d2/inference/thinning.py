"""Guo–Hall thinning, as MATLAB's ``bwmorph(B, 'thin', inf)``, at many thresholds of one map.

A pixel's neighborhood code has one bit per neighbor, counterclockwise from east.
"""

import numpy as np
from numba import njit


def _build_deletion_table() -> np.ndarray:
    """Return (2, 256) bool: whether each subiteration deletes a pixel, by neighborhood code."""
    # x[i] is whether neighbor i is set, and x[8] wraps around to x[0].
    x = [(np.arange(256) >> (bit % 8) & 1).astype(bool) for bit in range(9)]
    crossing_number = sum(~x[i] & (x[i + 1] | x[i + 2]) for i in (0, 2, 4, 6))
    even_pair_count = sum(x[i] | x[i + 1] for i in (0, 2, 4, 6))
    odd_pair_count = sum(x[i] | x[i + 1] for i in (1, 3, 5, 7))
    pair_count = np.minimum(even_pair_count, odd_pair_count)
    is_simple = (crossing_number == 1) & (pair_count >= 2) & (pair_count <= 3)
    is_kept_by_first = x[0] & (x[1] | x[2] | ~x[7])
    is_kept_by_second = x[4] & (x[5] | x[6] | ~x[3])
    return is_simple & ~np.stack([is_kept_by_first, is_kept_by_second])


_DELETION_TABLE = _build_deletion_table()


def thin_edges(mask: np.ndarray) -> np.ndarray:
    """Thin an (H, W) bool map to lines one pixel wide."""
    padded = np.pad(mask, 1)
    height, width = padded.shape
    pixel_indices = np.flatnonzero(padded)
    lengths = np.array([len(pixel_indices)])
    padded.flat[pixel_indices] = thin_prefixes(pixel_indices, lengths, height, width)[0]
    return padded[1:-1, 1:-1]


def thin_prefixes(
    pixel_indices: np.ndarray, lengths: np.ndarray, height: int, width: int
) -> np.ndarray:
    """Thin the set ``pixel_indices[:length]`` for each of ``lengths``.

    Args:
        pixel_indices: (P,) flat indices into the grid, none of them on its border.
        lengths: (T,) ascending prefix lengths.
        height: of the grid.
        width: of the grid.

    Returns:
        (T, P) bool: the pixels that remain of each prefix.
    """
    pixel_count = len(pixel_indices)
    offsets = np.array([1, 1 - width, -width, -1 - width, -1, width - 1, width, width + 1])
    # Pixels are addressed by their position in pixel_indices, so that the cost depends on P and not
    # on the grid size. Position P stands for every unset pixel.
    positions = np.full(height * width, pixel_count, np.int32)
    positions[pixel_indices] = np.arange(pixel_count)
    neighbors = positions[pixel_indices[:, None] + offsets]
    remaining = np.zeros((len(lengths), pixel_count + 1), bool)
    state_buffer = np.zeros((3, pixel_count + 1), np.uint8)
    queue_buffer = np.zeros((2, pixel_count), np.int32)
    _thin_prefixes(
        neighbors, lengths.astype(np.int64), _DELETION_TABLE, remaining, state_buffer, queue_buffer
    )
    return remaining[:, :-1]


@njit(cache=True, nogil=True)
def _thin_prefixes(
    neighbors: np.ndarray,
    lengths: np.ndarray,
    deletion_table: np.ndarray,
    remaining: np.ndarray,
    state_buffer: np.ndarray,
    queue_buffer: np.ndarray,
) -> None:
    initial_codes = state_buffer[0]
    codes = state_buffer[1]
    pending_passes = state_buffer[2]
    queue = queue_buffer[0]
    deleted_pixels = queue_buffer[1]
    prefix_length = 0
    for prefix_index in range(len(lengths)):
        is_set = remaining[prefix_index]
        for pixel in range(prefix_length, lengths[prefix_index]):
            for direction in range(8):  # direction ^ 4 is the opposite direction
                initial_codes[neighbors[pixel, direction]] |= 1 << (direction ^ 4)
        prefix_length = lengths[prefix_index]
        queue_length = 0
        for pixel in range(prefix_length):
            is_set[pixel] = True
            code = initial_codes[pixel]
            codes[pixel] = code
            if deletion_table[0, code] | deletion_table[1, code]:
                pending_passes[pixel] = 2
                queue[queue_length] = pixel
                queue_length += 1
        # A pixel leaves the queue once both subiterations have kept it with an unchanged code.
        subiteration = 0
        while queue_length:
            next_length = 0
            deleted_count = 0
            for index in range(queue_length):
                pixel = queue[index]
                pending_passes[pixel] -= 1
                if deletion_table[subiteration, codes[pixel]]:
                    is_set[pixel] = False
                    pending_passes[pixel] = 0
                    deleted_pixels[deleted_count] = pixel
                    deleted_count += 1
                elif pending_passes[pixel]:
                    queue[next_length] = pixel
                    next_length += 1
            for index in range(deleted_count):
                for direction in range(8):
                    neighbor = neighbors[deleted_pixels[index], direction]
                    if is_set[neighbor]:
                        codes[neighbor] ^= 1 << (direction ^ 4)
                        if not pending_passes[neighbor]:
                            queue[next_length] = neighbor
                            next_length += 1
                        pending_passes[neighbor] = 2
            queue_length = next_length
            subiteration = 1 - subiteration
