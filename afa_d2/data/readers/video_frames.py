"""Converting decoded video frames to the RGB pixels that a standard-range display shows.

FFmpeg converts Y'CbCr to RGB. Transfer and primaries are converted here, since its scale filter
maps the gamut too, which moves colours inside BT.709 by up to 10/255.
"""

from functools import cache
from typing import Any

import cv2
import numpy as np
from av.sidedata.sidedata import SideDataContainer

# Code points of ITU-T H.273, which FFmpeg uses for the matrix, the primaries and the transfer.
BT709 = 1
_UNSPECIFIED = 2
_BT601 = 6
_BT2020 = 9
_DISPLAY_P3 = 12
_PQ = 16
_HLG = 18

_MIN_HD_WIDTH = 1280
_MAX_SD_HEIGHT = 576
_MAX_UINT16 = 65535
_DISPLAY_GAMMA = 2.4  # ITU-R BT.1886
# Luminances in cd/m². HDR reference white (ITU-R BT.2408) becomes 255; highlights are clipped.
_REFERENCE_WHITE = 203
_PQ_PEAK = 10_000
_HLG_PEAK = 1000
_HLG_SYSTEM_GAMMA = 1.2
_BT2020_LUMA_WEIGHTS = np.array([[0.2627, 0.6780, 0.0593]])
# Of linear light, by the source's primaries.
_MATRICES_TO_BT709 = {
    _BT2020: np.array(
        [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
    ),
    _DISPLAY_P3: np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]]),
}


def convert_to_rgb(frame: Any) -> np.ndarray:
    """Return (H, W, 3) uint8 BT.709 RGB. Fills in the unspecified colour tags of ``frame``."""
    _infer_color_tags(frame)
    transfer = frame.color_trc
    matrix = _MATRICES_TO_BT709.get(frame.color_primaries)
    if matrix is None and transfer not in (_PQ, _HLG):
        return frame.to_ndarray(format="rgb24")
    light = _build_linear_table(transfer)[frame.to_ndarray(format="rgb48le")]
    if transfer == _HLG:  # from scene light to display light
        luminance = cv2.transform(light, _BT2020_LUMA_WEIGHTS)
        light *= luminance[..., None] ** (_HLG_SYSTEM_GAMMA - 1) * (_HLG_PEAK / _REFERENCE_WHITE)
    if matrix is not None:
        light = cv2.transform(light, matrix)
    signal = light.clip(0, 1) ** (1 / _DISPLAY_GAMMA)
    return cv2.convertScaleAbs(signal, alpha=255)


@cache
def _build_linear_table(transfer: int) -> np.ndarray:
    """Return the float32 light of each 16-bit signal value, by ITU-R BT.2100 or BT.1886.

    1 is reference white; for HLG it is the peak of the scene light.
    """
    signal = np.linspace(0, 1, _MAX_UINT16 + 1)
    if transfer == _PQ:
        power = signal ** (32 / 2523)
        ratio = np.maximum(power - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * power)
        light = ratio ** (8192 / 1305) * _PQ_PEAK / _REFERENCE_WHITE
    elif transfer == _HLG:
        exponential = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(signal <= 0.5, signal**2 / 3, exponential)
    else:
        light = signal**_DISPLAY_GAMMA
    return light.astype(np.float32)


def _infer_color_tags(frame: Any) -> None:
    """FFmpeg would decode every untagged frame as BT.601, which is the standard of SD alone."""
    is_hdr = frame.color_trc in (_PQ, _HLG)
    if frame.color_primaries == _UNSPECIFIED and (is_hdr or frame.colorspace == _BT2020):
        frame.color_primaries = _BT2020
    if frame.colorspace != _UNSPECIFIED or frame.format.is_rgb or frame.format.has_palette:
        return
    shorter_edge, longer_edge = sorted((frame.height, frame.width))
    is_hd = longer_edge >= _MIN_HD_WIDTH or shorter_edge > _MAX_SD_HEIGHT
    if frame.color_primaries == _BT2020:
        frame.colorspace = _BT2020
    elif frame.color_primaries == BT709 or is_hd:
        frame.colorspace = BT709
    else:
        frame.colorspace = _BT601


def read_display_matrix(frame: Any) -> np.ndarray:
    """Return the (2, 2) matrix M with ``(x, y) @ M`` the displayed position of a stored pixel."""
    # ``frame.side_data`` would keep the frame's pixels alive in a reference cycle.
    side_data = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if side_data is None:
        return np.eye(2)
    return np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2].astype(float)


def swaps_axes(matrix: np.ndarray) -> bool:
    return bool(abs(matrix[0, 1]) > abs(matrix[0, 0]))


def apply_display_matrix(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Rotate and flip a frame by the nearest of the eight right-angle transforms.

    Args:
        pixels: (H, W, C).
        matrix: (2, 2), from `read_display_matrix`.
    """
    if swaps_axes(matrix):
        pixels = pixels.transpose(1, 0, 2)
        matrix = matrix[::-1]
    if matrix[0, 0] < 0:
        pixels = pixels[:, ::-1]
    if matrix[1, 1] < 0:
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)
