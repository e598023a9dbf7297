"""Decoding mask files to labels, and encoding labels as PNG."""

import io
import json
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image, PngImagePlugin

from ...utils.errors import UserError
from ..label_space import BLACK, UNKNOWN, LabelSpace, Pixel
from .images import open_file
from .rasters import Box, Raster

# Predicted masks store their class names and colours under this tag, so any dataset decodes them.
CLASSES_KEY = "afa_d2_classes"
_MAX_COLOR_COUNT = 1 << 16


class RawMask(NamedTuple):
    """A mask file's content before its values are mapped to labels."""

    pixels: list[Pixel]  # the V distinct values
    counts: list[int]  # the number of pixels with each value
    size: tuple[int, ...]  # (H, W)
    apply_lookup_table: Callable[[np.ndarray], np.ndarray]  # from a (V,) table to (H, W)

    def compute_value_indices(self) -> np.ndarray:
        """Return each pixel's index in `pixels`, as (H, W)."""
        dtype = np.uint8 if len(self.pixels) < 256 else np.uint16
        return self.apply_lookup_table(np.arange(len(self.pixels)).astype(dtype))

    def convert_to_labels(self, label_space: LabelSpace, path: object) -> np.ndarray:
        """Return (H, W) labels, or raise `UserError` if a value maps to no class.

        Args:
            label_space: the classes and their encoding.
            path: names the file in the message.
        """
        table = [label_space.decode_pixel(pixel) for pixel in self.pixels]
        if UNKNOWN in table:
            entries = zip(self.pixels, self.counts, table, strict=True)
            unknown_counts = {pixel: count for pixel, count, label in entries if label == UNKNOWN}
            raise UserError(label_space.describe_unknown(unknown_counts, path))
        return self.apply_lookup_table(np.array(table, label_space.dtype))


def read_mask(path: str | Path, label_space: LabelSpace, box: Box | None = None) -> np.ndarray:
    """Return (H, W) labels of ``label_space.dtype``.

    Args:
        path: the mask file.
        label_space: the classes and their encoding.
        box: the window of a TIFF to read; all of it by default.
    """
    return decode_raw_mask(open_file(path), path, box).convert_to_labels(label_space, path)


def convert_values_to_labels(
    values: np.ndarray, label_space: LabelSpace, path: str | Path
) -> np.ndarray:
    """Return (H, W) labels of ``label_space.dtype``.

    Args:
        values: (H, W), as stored in the file.
        label_space: the classes and their encoding.
        path: names the file in error messages.
    """
    raw_mask = index_mask_values(values, lambda value: Pixel("grey", value))
    return raw_mask.convert_to_labels(label_space, path)


def decode_raw_mask(file: Image.Image | Raster, path: object, box: Box | None = None) -> RawMask:
    """Find the distinct values of a mask file.

    Args:
        file: from `open_file`.
        path: names the file in error messages.
        box: the window of a `Raster` to read; all of it by default.
    """
    if isinstance(file, Raster):
        return _apply_classes_tag(_decode_raster(file, box), file.tags)
    if file.format in ("JPEG", "MPO"):
        return _decode_jpeg(file)
    if file.mode == "1":
        bits = np.asarray(file).clip(0, 1).astype(np.uint8)
        return index_mask_values(bits, lambda bit: Pixel("grey", bit, (255 * bit,) * 3))
    if file.mode == "P":
        file.apply_transparency()
        entries = file.getpalette("RGBA") or []
        palette = {start // 4: entries[start : start + 4] for start in range(0, len(entries), 4)}
        raw_mask = _decode_palette(np.asarray(file), palette)
    else:
        is_native_mode = file.mode in ("L", "RGB", "F") or file.mode.startswith("I")
        values = np.asarray(file if is_native_mode else file.convert("RGBA"))
        raw_mask = _decode_colors(values, path) if values.ndim == 3 else _decode_grey(values)
    return _apply_classes_tag(raw_mask, file.info)


def index_mask_values(values: np.ndarray, create_pixel: Callable[[Any], Pixel]) -> RawMask:
    """Find the distinct values of an array.

    Args:
        values: (H, W), of any dtype.
        create_pixel: converts one distinct value to a `Pixel`.
    """
    if values.dtype == np.uint8:
        histogram: Any = Image.fromarray(values).getcolors(256) or []
        counts = [count for count, _ in histogram]
        distinct_values = [value for _, value in histogram]

        def apply_lookup_table(table: np.ndarray) -> np.ndarray:
            dense_table = np.zeros(256, table.dtype)
            dense_table[distinct_values] = table
            return cv2.LUT(values, dense_table)
    else:
        # Masks consist of long runs, so run-length encoding leaves `np.unique` little to sort.
        flat = values.ravel()
        run_starts = np.flatnonzero(np.append(True, flat[1:] != flat[:-1]))
        run_lengths = np.diff(run_starts, append=len(flat))
        unique_values, run_value_indices = np.unique(flat[run_starts], return_inverse=True)
        counts = np.bincount(run_value_indices, run_lengths).astype(int).tolist()
        distinct_values = unique_values.tolist()

        def apply_lookup_table(table: np.ndarray) -> np.ndarray:
            return table[run_value_indices].repeat(run_lengths).reshape(values.shape)

    pixels = [create_pixel(value) for value in distinct_values]
    return RawMask(pixels, counts, values.shape, apply_lookup_table)


def encode_mask(labels: np.ndarray, label_space: LabelSpace | None = None) -> bytes:
    """Return a PNG of class indices.

    Args:
        labels: (H, W) uint8 or uint16.
        label_space: stored under `CLASSES_KEY` and, for uint8 labels, as the palette.
    """
    image = Image.fromarray(labels)
    metadata = PngImagePlugin.PngInfo()
    if label_space is not None:
        metadata.add_text(CLASSES_KEY, encode_classes_tag(label_space), zip=True)
        if labels.dtype == np.uint8:
            palette = np.pad(label_space.colors, ((0, 256 - len(label_space)), (0, 0)))
            image.putpalette(palette.ravel().tolist())
    buffer = io.BytesIO()
    image.save(buffer, "PNG", pnginfo=metadata)
    return buffer.getvalue()


def encode_classes_tag(label_space: LabelSpace) -> str:
    """Return the value of the `CLASSES_KEY` tag: a JSON object from class name to colour."""
    return json.dumps(dict(zip(label_space.names, label_space.colors, strict=True)))


def decode_classes_tag(tags: Any) -> dict[str, Any]:
    """Return each class's colour by name; empty if ``tags`` has no valid `CLASSES_KEY`."""
    try:
        return dict(json.loads(tags[CLASSES_KEY])) if CLASSES_KEY in tags else {}
    except (TypeError, ValueError):
        return {}


def _apply_classes_tag(raw_mask: RawMask, tags: Any) -> RawMask:
    """Name each value's class by its index, or by its colour if the palette was reordered."""
    classes = decode_classes_tag(tags)
    if not classes:
        return raw_mask
    names = list(classes)
    colors = [tuple(color) for color in classes.values()]

    def convert_pixel(pixel: Pixel) -> Pixel:
        index = pixel.value if pixel.value in range(len(names)) else None
        if index is not None and (pixel.form == "grey" or pixel.color == colors[int(index)]):
            return Pixel("named", name=names[int(index)])
        if pixel.value in (255, 65535) and pixel.form != "color":
            return Pixel("named", name=None)
        if pixel.color in colors:
            return Pixel("named", name=names[colors.index(pixel.color)])
        return pixel

    return raw_mask._replace(pixels=[convert_pixel(pixel) for pixel in raw_mask.pixels])


def _decode_jpeg(image: Image.Image) -> RawMask:
    channels = np.atleast_3d(np.asarray(image if image.mode == "L" else image.convert("RGB")))
    return index_mask_values(channels.max(2), lambda value: Pixel("jpeg", value, (value,) * 3))


def _decode_grey(values: np.ndarray, nodata: float | None = None) -> RawMask:
    def create_pixel(value: float) -> Pixel:
        if math.isnan(value):
            return Pixel("named", name=None)
        number = int(value) if value % 1 == 0 else value
        color = (int(value),) * 3 if values.dtype == np.uint8 else None
        return Pixel("grey", number, color, is_nodata=value == nodata)

    return index_mask_values(values, create_pixel)


def _decode_palette(
    indices: np.ndarray, palette: Mapping[int, Sequence[int]], nodata: Any = None
) -> RawMask:
    def create_pixel(index: int) -> Pixel:
        red, green, blue, alpha = palette.get(index, (*BLACK, 255))
        is_nodata = index == nodata
        if is_nodata:
            alpha = 255  # GDAL reports the no-data entry as transparent
        return Pixel("palette", index, (red, green, blue), alpha, is_nodata)

    return index_mask_values(indices, create_pixel)


def _decode_colors(pixels: np.ndarray, path: object) -> RawMask:
    def create_pixel(packed_color: int) -> Pixel:
        red, green, blue, alpha = packed_color.to_bytes(4, "little")
        grey_value = red if red == green == blue else None
        return Pixel("color", grey_value, (red, green, blue), alpha)

    rgba = cv2.cvtColor(pixels, cv2.COLOR_RGB2RGBA) if pixels.shape[2] == 3 else pixels
    packed_colors = np.ascontiguousarray(rgba).view("<u4")[..., 0]
    raw_mask = index_mask_values(packed_colors, create_pixel)
    if len(raw_mask.pixels) > _MAX_COLOR_COUNT:
        raise UserError(
            f"{path} has {len(raw_mask.pixels):,} colours, but a mask has at most "
            f"{_MAX_COLOR_COUNT:,}. It is probably a photo."
        )
    return raw_mask


def _decode_raster(raster: Raster, box: Box | None) -> RawMask:
    pixels = raster.read(box)
    if raster.band_count == 1 and raster.palette:
        return _decode_palette(pixels[..., 0], raster.palette, raster.nodata)
    is_repeated = raster.band_count == 3 and raster.dtype != np.uint8
    if raster.band_count == 1 or (is_repeated and (pixels == pixels[..., :1]).all()):
        return _decode_grey(pixels[..., 0], raster.nodata)
    if raster.dtype != np.uint8 or not (raster.band_count == 3 or raster.has_alpha):
        if np.isin(pixels, (0, 1, 255)).all():  # one-hot, with 0 where no band is set
            indices = np.where(pixels.any(2), pixels.argmax(2) + 1, 0)
            return index_mask_values(indices, lambda index: Pixel("bands", index))
        raise UserError(
            f"{raster.path} has {raster.band_count} bands of {raster.dtype}, but a mask must have "
            "one band of class values, a binary band for each class, or 8-bit colours."
        )
    if raster.band_count == 2:
        pixels = pixels[..., [0, 0, 0, 1]]  # grey and alpha to RGBA
    return _decode_colors(pixels, raster.path)
