"""Resizing images to the network's input resolution."""

from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
from PIL import Image

# `cv2.INTER_AREA` supports at most this many channels.
_MAX_CHANNELS = 4


def resize_for_inference(image: np.ndarray, cfg: Any, size_limit: Sequence[int] = ()) -> np.ndarray:
    """Resize an image as Detectron2's `DefaultPredictor` does.

    Args:
        image: (H, W, C) in 0-255.
        cfg: supplies ``INPUT.MIN_SIZE_TEST`` and ``INPUT.MAX_SIZE_TEST``.
        size_limit: a maximum height and width; a larger result is downsampled to fit.
    """
    size = compute_working_size(image.shape[:2], cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST)
    limit_scales = [limit / length for limit, length in zip(size_limit, size, strict=False)]
    scale = min([1, *limit_scales])
    height, width = (max(round(length * scale), 1) for length in size)
    if (height, width) == image.shape[:2]:
        return image
    # When upsampling, OpenCV is within 1/255 of Pillow, and ten times as fast.
    if image.dtype != np.uint8 or height > len(image):
        return resize_image(image, [width, height])
    return np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR))


def compute_working_size(
    size: Sequence[Any],
    min_size: int,
    max_size: int,
    min_function: Callable[..., Any] = min,
    max_function: Callable[..., Any] = max,
) -> list[Any]:
    """Return the output size of Detectron2's `ResizeShortestEdge`.

    The arithmetic is in integers, so that an exported graph can evaluate it on symbolic sizes.

    Args:
        size: (H, W).
        min_size: the target length of the shorter edge; 0 keeps ``size``.
        max_size: the maximum length of the longer edge.
        min_function: `min`, or `torch.sym_min` for symbolic sizes.
        max_function: `max`, or `torch.sym_max` for symbolic sizes.
    """
    if not min_size:
        return list(size)
    shorter_edge = min_function(*size)
    longer_edge = max_function(*size)
    return [
        min_function(
            _scale_length(length, min_size, shorter_edge),
            _scale_length(length, max_size, longer_edge),
        )
        for length in size
    ]


def resize_image(image: np.ndarray, width_height: list[int]) -> np.ndarray:
    """Downsample by area averaging, or upsample bilinearly.

    Args:
        image: (H, W, C), with any number of channels.
        width_height: the output size, in OpenCV's order.
    """
    interpolation = cv2.INTER_AREA if width_height[1] < len(image) else cv2.INTER_LINEAR
    chunks = []
    for start in range(0, image.shape[2], _MAX_CHANNELS):
        chunk = image[..., start : start + _MAX_CHANNELS]
        chunks.append(cv2.resize(chunk, width_height, interpolation=interpolation))
    return np.dstack(chunks)


def _scale_length(length: Any, numerator: Any, denominator: Any) -> Any:
    """Return ``length * numerator / denominator``, rounded half up."""
    return (2 * length * numerator + denominator) // (2 * denominator)
