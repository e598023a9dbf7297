"""Overlays, legends and contact sheets. Images are (H, W, 3) uint8 RGB, and label maps (H, W)."""

import io
import math
import textwrap
from collections.abc import Sequence
from functools import lru_cache

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from .fonts import select_font

_BOUNDARY_COLOR = np.array([255, 255, 0], np.float32)
_PANEL_GAP = 6
_MIN_CAPTION_FONT_SIZE = 14
# Viewers scale a wide sheet down. This ratio gives 15-pixel captions at a width of 1000 pixels.
_CAPTION_FONT_SIZE_PER_SHEET_WIDTH = 0.015
_MAX_CAPTION_WIDTH_EM = 12  # A cell is widened to fit its caption, up to this many font sizes.


def colorize(labels: np.ndarray, colors: Sequence[Sequence[int]]) -> np.ndarray:
    """Convert a label map to an (H, W, 3) image.

    Args:
        labels: (H, W) unsigned integers. Values >= K are drawn black.
        colors: (K, 3) RGB colours.
    """
    lookup_table = np.zeros((np.iinfo(labels.dtype).max + 1, 3), np.uint8)
    lookup_table[: len(colors)] = colors
    if labels.dtype == np.uint8:
        return cv2.applyColorMap(labels, lookup_table[:, None])
    return lookup_table[labels]


def draw_overlay(
    image: np.ndarray,
    labels: np.ndarray,
    colors: Sequence[Sequence[int]],
    transparent_label: int | None = None,
) -> np.ndarray:
    """Blend the class colours into an image at 50% opacity, and return the (H, W, 3) result.

    Args:
        image: (H, W, 3), which is not modified.
        labels: (H, W) unsigned integers.
        colors: (K, 3) RGB colours.
        transparent_label: a label whose pixels show the unchanged image.
    """
    overlay = colorize(labels, colors)
    cv2.addWeighted(image, 0.5, overlay, 0.5, 0, dst=overlay)
    if transparent_label is None:
        return overlay
    is_transparent = labels == transparent_label
    return cv2.copyTo(image, is_transparent.view(np.uint8), dst=overlay)


def draw_boundaries(image: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Draw yellow boundaries on the image at half brightness, and return the (H, W, 3) result.

    Args:
        image: (H, W, 3), which is not modified.
        probabilities: (H, W) edge probabilities in [0, 1], used as the opacity.
    """
    opacity = probabilities[..., None]
    return (image * (1 - opacity) / 2 + _BOUNDARY_COLOR * opacity).astype(np.uint8)


def add_legend(
    image: np.ndarray, names: Sequence[str], colors: Sequence[Sequence[int]]
) -> np.ndarray:
    """Append a legend below an image, and return the (H + legend height, W, 3) result.

    Args:
        image: (H, W, 3).
        names: K class names.
        colors: (K, 3) RGB colours.
    """
    hashable_colors = tuple(tuple(color) for color in colors)
    legend = _draw_legend(image.shape[1], tuple(names), hashable_colors)
    return np.vstack([image, legend])


@lru_cache(64)
def _draw_legend(
    width: int, names: tuple[str, ...], colors: tuple[tuple[int, ...], ...]
) -> np.ndarray:
    font_size = max(width // 60, 11)
    line_height = round(font_size * 1.5)
    margin = font_size // 2

    entries = []
    left = top = margin
    for name in names:
        label = select_font(name)
        font = label.load_font(font_size)
        entry_width = line_height + round(font.getlength(label.text))
        if left > margin and left + entry_width > width:
            left = margin
            top += line_height
        entries.append((left, top, label.text, font))
        left += entry_width + font_size

    legend = Image.new("RGB", (width, top + line_height + margin // 2), "white")
    draw = ImageDraw.Draw(legend)
    for (left, top, text, font), color in zip(entries, colors, strict=True):
        swatch_box = (left, top, left + font_size, top + font_size)
        draw.rectangle(swatch_box, fill=color, outline="black")
        draw.text((left + line_height, top), text, fill="black", font=font)
    return np.asarray(legend)


def downsample(image: np.ndarray, max_size: int, interpolation: int = cv2.INTER_AREA) -> np.ndarray:
    """Limit the size of an image, keeping its aspect ratio. A smaller image is returned as is.

    Args:
        image: an (H, W, C) image or an (H, W) map.
        max_size: the maximum height and width of the result.
        interpolation: an OpenCV flag. Label maps need ``cv2.INTER_NEAREST``.
    """
    height, width = image.shape[:2]
    scale = max_size / max(height, width)
    if scale >= 1:
        return image
    new_width = max(round(width * scale), 1)
    new_height = max(round(height * scale), 1)
    return cv2.resize(image, (new_width, new_height), interpolation=interpolation)


def draw_contact_sheet(panels: Sequence[tuple[str, np.ndarray]], columns: int = 4) -> np.ndarray:
    """Arrange captioned images in a grid, and return it as one (H, W, 3) image.

    The font size grows with the sheet's width, and long captions are wrapped.

    Args:
        panels: a caption and an (h, w, 3) image for each cell, in row-major order.
        columns: the maximum number of columns.
    """
    column_count = min(columns, len(panels))
    row_count = math.ceil(len(panels) / column_count)
    image_height = max(image.shape[0] for _, image in panels)
    image_width = max(image.shape[1] for _, image in panels)
    font_size = round(column_count * image_width * _CAPTION_FONT_SIZE_PER_SHEET_WIDTH)
    font_size = max(font_size, _MIN_CAPTION_FONT_SIZE)

    captions = [select_font(caption) for caption, _ in panels]
    fonts = [caption.load_font(font_size) for caption in captions]
    texts = [caption.text for caption in captions]
    text_width = max(font.getlength(text) for text, font in zip(texts, fonts, strict=True))
    padded_text_width = math.ceil(text_width) + _PANEL_GAP  # separates adjacent captions
    caption_width = min(padded_text_width, _MAX_CAPTION_WIDTH_EM * font_size)
    cell_width = max(image_width, caption_width)
    caption_lines = [
        _wrap_text(text, font, cell_width) for text, font in zip(texts, fonts, strict=True)
    ]
    line_height = round(font_size * 1.3)
    caption_height = max(len(lines) for lines in caption_lines) * line_height

    column_stride = cell_width + _PANEL_GAP
    row_stride = caption_height + image_height + _PANEL_GAP
    sheet_size = (column_count * column_stride + _PANEL_GAP, row_count * row_stride + _PANEL_GAP)
    sheet = Image.new("RGB", sheet_size, "white")
    draw = ImageDraw.Draw(sheet)
    for index, (_, image) in enumerate(panels):
        row, column = divmod(index, column_count)
        left = _PANEL_GAP + column * column_stride
        image_top = _PANEL_GAP + row * row_stride + caption_height
        lines = caption_lines[index]
        for line_index, line in enumerate(lines):
            line_top = image_top - (len(lines) - line_index) * line_height
            draw.text((left, line_top), line, fill="black", font=fonts[index])
        sheet.paste(Image.fromarray(image), (left, image_top))
    return np.asarray(sheet)


def _wrap_text(text: str, font: ImageFont.FreeTypeFont, max_width: int) -> list[str]:
    """Split ``text`` into lines that are at most ``max_width`` pixels wide in ``font``."""
    lines = [text]
    for max_line_length in range(len(text) - 1, 0, -1):
        if all(font.getlength(line) <= max_width for line in lines):
            break
        lines = textwrap.wrap(text, max_line_length)
    return lines


def encode_image(pixels: np.ndarray, file_format: str) -> bytes:
    """Encode an image as the content of a file.

    Args:
        pixels: an (H, W, 3) RGB image or an (H, W) greyscale image.
        file_format: a Pillow format name, such as ``"JPEG"`` or ``"PNG"``.
    """
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, file_format, quality=92, compress_level=1)
    return buffer.getvalue()
