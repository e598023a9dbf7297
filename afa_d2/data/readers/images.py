"""Decoding images from files, PIL images and arrays.

A model's `Ranges` select one of two formats. Without ranges, an image is (H, W, 3) uint8 RGB. With
C ranges, it is (H, W, C) float32 in the file's units, with NaN where there is no data.
"""

import io
import math
import os
import reprlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from ...utils.errors import UserError
from .rasters import MIN_FILL_MAGNITUDE, TIFF_SUFFIXES, Box, Raster, Windowed
from .units import SAMPLE_SIZE, check_units

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif"}
    | {".tiff", ".webp"}
)
# Pillow raises `DecompressionBombError` if a header declares more pixels than this.
MAX_PIXELS = 2 * int(Image.MAX_IMAGE_PIXELS or 0)
# Of all bands together: 16 GiB as float32.
MAX_VALUES = 1 << 32
# TIFF tags.
_BITS_PER_SAMPLE = 258
_PHOTOMETRIC_INTERPRETATION = 262
_ORIENTATION = 0x0112
_GDAL_NODATA = 42113
# An alpha band is a measurement if a larger fraction of it is neither transparent nor opaque.
_MAX_TRANSLUCENT_FRACTION = 0.1

# (C, 2): the values of each band that are scaled to 0 and 255. Empty for 8-bit RGB.
Ranges = Sequence[Sequence[float]]


def open_file(
    path: str | Path, page: int | None = None, content: bytes | None = None
) -> Image.Image | Raster:
    """Return a decoded PIL image in its EXIF orientation, or a `Raster` if Pillow would lose data.

    Args:
        path: an image file.
        page: of a TIFF stack, counted from 0. Other formats ignore it.
        content: is decoded instead of the file, by Pillow.

    Raises:
        UserError: if the file is damaged or too large.
    """
    try:
        with Image.open(str(path) if content is None else io.BytesIO(content)) as image:
            if content is None and image.format == "TIFF" and (page or not _requires_pillow(image)):
                return Raster(path, page=page)
            if content is None and _is_16_bit_multiband_png(image):
                return Raster(path, "PNG")
            image.load()
            has_metadata = not image.info.keys() <= {"dpi", "gamma", "transparency"}
            # Pillow orients a TIFF as it loads it.
            may_be_rotated = image.format != "TIFF" and (image.format != "PNG" or has_metadata)
            if not may_be_rotated or image.getexif().get(ExifTags.Base.Orientation, 1) == 1:
                return image
            oriented_image = ImageOps.exif_transpose(image)
            oriented_image.format = image.format
            return oriented_image
    except UserError:
        raise
    except (Image.DecompressionBombError, OSError, SyntaxError, ValueError) as error:
        if str(path).lower().endswith(TIFF_SUFFIXES):
            return Raster(path, page=page)
        if isinstance(error, Image.DecompressionBombError):
            raise _build_size_error(path) from error
        raise UserError(f"Cannot read {path}: {error}. Replace or remove the file.") from error


def open_image(
    path: str | Path, ranges: Ranges = (), box: Box | None = None
) -> np.ndarray | Windowed:
    """Return (H, W, C) pixels, without a no-data mask or a check of units.

    Args:
        path: an image file. A TIFF is read lazily, when the result is sliced.
        ranges: ``INPUT.RANGES``; empty for 8-bit RGB.
        box: the window of a TIFF to cover; all of it by default.
    """
    return open_pixels(open_file(path), ranges, path, box)


def open_windowed(raster: Raster, ranges: Ranges) -> Windowed:
    """Return a lazy (H, W, C) array, for sliding-window inference.

    Args:
        raster: its units are checked on a subsample of all of it, since one window may be dark.
        ranges: ``INPUT.RANGES``; empty for 8-bit RGB.
    """
    windows = _open_windows(raster, ranges, raster.box)
    if ranges:
        sample_size = [min(length, SAMPLE_SIZE) for length in raster.size]
        sample = read_window(raster, ranges, box=None, size=sample_size)
        check_units(sample, ranges, raster.path)
    return windows


def read_window(
    raster: Raster, ranges: Ranges, box: Box | None, size: Sequence[int] | None = None
) -> np.ndarray:
    """Return one window as (H, W, C), in the model's format.

    Args:
        raster: the image.
        ranges: ``INPUT.RANGES``; empty for 8-bit RGB.
        box: the window to read; None for the entire raster.
        size: an (H, W) to subsample the window to.
    """
    pixels = read_raster_pixels(raster, box, size)
    if raster.has_alpha and pixels.shape[2] != len(ranges) and is_transparency(pixels[..., -1]):
        pixels = pixels[..., :-1]
    nodata = raster.nodata
    if nodata is not None and _needs_decoding(raster):
        nodata = _decode_samples(np.array(nodata), raster.bit_depth, raster.is_white_zero).item()
    return _convert_to_model_format(pixels, ranges, raster.path, nodata)


def read_image(path: str | Path, ranges: Ranges = (), box: Box | None = None) -> np.ndarray:
    """Read an image for inference, and check its units.

    Args:
        path: an image file.
        ranges: ``INPUT.RANGES``; empty for 8-bit RGB.
        box: the window of a TIFF to read; all of it by default.

    Returns:
        (H, W, C). It is a masked array if any pixel has no data.
    """
    file = open_file(path)
    pixels = load_array(open_pixels(file, ranges, path, box), path)
    if isinstance(file, Image.Image):
        pixels = mask_missing_pixels(pixels, _find_missing_pixels(file))
    elif file.driver == "GTiff":
        pixels = mask_missing_pixels(pixels, ~file.has_data(box or file.box, len(ranges)))
    check_units(pixels, ranges, path)
    return pixels


def fits_in_one_array(shape: Sequence[int]) -> bool:
    """Return whether an image of ``shape``, (H, W) or (H, W, C), may be read at once."""
    return shape[0] * shape[1] <= MAX_PIXELS and math.prod(shape) <= MAX_VALUES


def load_array(pixels: np.ndarray | Windowed, path: object) -> np.ndarray:
    """Read a lazy array into memory, or raise `UserError` if it is too large.

    Args:
        pixels: (H, W) or (H, W, C).
        path: names the file in the message.
    """
    if isinstance(pixels, Windowed) and not fits_in_one_array(pixels.shape):
        raise _build_size_error(path)
    return pixels[:, :]


def convert_to_image(source: Any, ranges: Ranges = ()) -> np.ndarray:
    """Convert a user's input to the format of `read_image`.

    Args:
        source: a path, a PIL image, or an (H, W) or (H, W, C) array.
        ranges: ``INPUT.RANGES``; empty for 8-bit RGB.

    Returns:
        (H, W, C), which shares no memory with ``source``. It is a masked array if any pixel has no
        data in every band.
    """
    if isinstance(source, str | os.PathLike):
        return read_image(os.path.expanduser(source), ranges)
    if isinstance(source, Image.Image):
        name = "The image"
        pixels, is_missing = _convert_pil_image(source, ranges, name)
    else:
        name = "The array"
        pixels, is_missing = _convert_array(source, ranges, name)
    pixels = mask_missing_pixels(pixels, is_missing)
    check_units(pixels, ranges, name)
    return pixels


def mask_missing_pixels(pixels: np.ndarray, is_missing: np.ndarray | np.bool_) -> np.ndarray:
    """Return a masked array if any pixel is missing or has no finite band, or else ``pixels``.

    Args:
        pixels: (H, W, C).
        is_missing: (H, W) bool, or a scalar.
    """
    if pixels.dtype.kind == "f":
        is_missing = is_missing | ~np.isfinite(pixels).any(2)
    if not is_missing.any():
        return pixels
    return np.ma.masked_array(pixels, np.broadcast_to(np.atleast_3d(is_missing), pixels.shape))


def read_pil_pixels(image: Image.Image) -> np.ndarray:
    """Return (H, W, 1) or (H, W, 3) pixels, without the alpha channel."""
    is_native_mode = image.mode in ("L", "RGB", "F") or image.mode.startswith("I")
    return np.atleast_3d(np.asarray(image if is_native_mode else image.convert("RGB")))


def read_raster_pixels(
    raster: Raster, box: Box | None = None, size: Sequence[int] | None = None
) -> np.ndarray:
    """Return (H, W, C): the stored bands or, up to 8 bits, the colours as Pillow decodes them.

    Args:
        raster: the image.
        box: the window to read; None for the entire raster.
        size: an (H, W) to subsample the window to.
    """
    pixels = raster.read(box, size)
    if _needs_decoding(raster):
        is_inverted = (
            np.arange(raster.band_count) == 0
        ) & raster.is_white_zero  # not the alpha band
        table = _decode_samples(np.arange(256)[:, None], raster.bit_depth, is_inverted)
        return table.clip(0, 255).astype(np.uint8)[pixels, np.arange(raster.band_count)]
    if raster.palette is None or raster.dtype != np.uint8:
        return pixels
    colors = np.array([raster.palette.get(index, (0, 0, 0))[:3] for index in range(256)], np.uint8)
    return colors[pixels[..., 0]]


def is_transparency(band: np.ndarray) -> bool:
    """Return whether an (H, W) alpha band is transparency, and not a measurement."""
    opaque = np.iinfo(band.dtype).max if band.dtype.kind == "u" else 1
    is_translucent = (band != 0) & (band != opaque)
    return bool(is_translucent.mean() <= _MAX_TRANSLUCENT_FRACTION)


def rescale_intensity(pixels: np.ndarray, ranges: Ranges) -> np.ndarray:
    """Scale each band to float32 in 0-255, with 0 for no data.

    Args:
        pixels: (..., C), in the units of ``ranges``.
        ranges: ``INPUT.RANGES``. If it is empty, ``pixels`` is returned unchanged.
    """
    if not ranges:
        return pixels
    low, high = np.array(ranges, np.float32).T
    intensities = (pixels - low) * (255 / (high - low))
    return np.nan_to_num(intensities.clip(0, 255), copy=False)


def convert_to_rgb(image: np.ndarray) -> np.ndarray:
    """Convert (H, W, C) in 0-255 to uint8 RGB: the first three bands, or the first as grey."""
    if image.dtype == np.uint8 and image.shape[2] == 3:
        return image
    band_indices = [0, 1, 2] if image.shape[2] > 2 else [0, 0, 0]
    return image[..., band_indices].round().astype(np.uint8)


def _requires_pillow(tiff: Image.Image) -> bool:
    """Return whether a TIFF has an orientation or a colour space that GDAL would not apply."""
    return tiff.getexif().get(_ORIENTATION, 1) != 1 or tiff.mode in ("CMYK", "LAB")


def _is_16_bit_multiband_png(image: Any) -> bool:
    """Return whether Pillow would reduce ``image`` from 16 to 8 bits."""
    if image.format != "PNG" or image.mode.startswith("I"):
        return False
    return ";16" in str(image.tile[0][3])


def _needs_decoding(raster: Raster) -> bool:
    """Return whether ``raster`` is grey or RGB, but packed below 8 bits or inverted."""
    is_grey_or_rgb = raster.dtype == np.uint8 and (raster.band_count in (1, 3) or raster.has_alpha)
    is_encoded = raster.bit_depth < 8 or raster.is_white_zero
    return is_grey_or_rgb and raster.palette is None and is_encoded


def _decode_samples(
    samples: np.ndarray, bit_depth: int, is_inverted: np.ndarray | bool
) -> np.ndarray:
    """Convert samples of at most 8 bits to brightness in 0-255."""
    intensities = np.rint(samples * np.float32(255 / (2**bit_depth - 1)))
    return np.where(is_inverted, 255 - intensities, intensities)


def open_pixels(
    file: Image.Image | Raster, ranges: Ranges, name: object, box: Box | None = None
) -> np.ndarray | Windowed:
    """`open_image` for a result of `open_file`, which messages call ``name``."""
    if isinstance(file, Raster):
        return _open_windows(file, ranges, box or file.box)
    return _convert_to_model_format(read_pil_pixels(file), ranges, name, _get_nodata_value(file))


def _open_windows(raster: Raster, ranges: Ranges, box: Box) -> Windowed:
    """Check the band count and the type in the header, before any pixel is read."""
    band_count = raster.band_count
    if raster.palette is not None and raster.dtype == np.uint8:
        band_count = 3
    elif raster.has_alpha and _accepts_bands(band_count - 1, raster.dtype, ranges):
        band_count -= 1  # `read_window` decides whether the last band is transparency
    _check_format(band_count, raster.dtype, ranges, raster.path)
    return Windowed(partial(read_window, raster, ranges), box, channel_shape=[len(ranges) or 3])


def _convert_pil_image(
    image: Image.Image, ranges: Ranges, name: object
) -> tuple[np.ndarray, np.ndarray | np.bool_]:
    """Return the (H, W, C) pixels and the (H, W) no-data mask."""
    if not image.width or not image.height:
        raise UserError(f"{name} has size {image.size}. Pass an image with at least one pixel.")
    try:
        image.load()  # which applies a TIFF's orientation, and keeps its other tags
        oriented_image = image if image.format == "TIFF" else ImageOps.exif_transpose(image)
        pixels = read_pil_pixels(oriented_image)
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(f"{name} cannot be decoded: {error}. Open its file again.") from error
    pixels = _convert_to_model_format(pixels, ranges, name, _get_nodata_value(image))
    return pixels, _find_missing_pixels(image)


def _get_nodata_value(image: Image.Image) -> float | None:
    """Return a TIFF's no-data value as Pillow decodes it, or None."""
    tags = getattr(image, "tag_v2", {})
    if _GDAL_NODATA not in tags:
        return None
    nodata = float(tags[_GDAL_NODATA])
    if image.mode not in ("1", "L"):
        return nodata
    bit_depth = tags.get(_BITS_PER_SAMPLE, (1,))[0]
    is_white_zero = tags.get(_PHOTOMETRIC_INTERPRETATION) == 0
    return _decode_samples(np.array(nodata), bit_depth, is_white_zero).item()


def _find_missing_pixels(image: Image.Image) -> np.ndarray | np.bool_:
    """Return the negation of `Raster.has_data`, for a TIFF that Pillow has decoded."""
    if (nodata := _get_nodata_value(image)) is not None:
        samples = np.asarray(image.convert("L") if image.mode == "1" else image)
        return (np.atleast_3d(samples) == nodata).all(2)
    if image.format == "TIFF" and image.mode in ("LA", "RGBA"):
        return np.asarray(image.getchannel("A")) == 0
    return np.False_


def _convert_array(
    source: Any, ranges: Ranges, name: object
) -> tuple[np.ndarray, np.ndarray | np.bool_]:
    """Return a copy of the pixels, (H, W, C), and the (H, W) no-data mask."""
    is_array = isinstance(source, np.ndarray) and source.dtype.kind in "buif"
    if is_array and source.ndim in (2, 3) and source.size:
        pixels = np.atleast_3d(np.asarray(source))
        mask = np.atleast_3d(np.ma.getmaskarray(source))
        if ranges:
            values = _convert_to_model_format(
                np.where(mask, np.zeros_like(pixels), pixels), ranges, name
            )
            values[mask] = np.nan
            return values, np.False_
        if pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3, 4):
            is_missing = mask[..., :3].all(2) if mask.any() else np.False_
            return _convert_to_model_format(pixels[..., :3].copy(), ranges, name), is_missing
    expected = f"(H, W, {len(ranges)})" if ranges else "(H, W, 3) uint8 RGB"
    raise UserError(
        f"An image is a path, a PIL image or an {expected} array, not {_describe_argument(source)}."
    )


def _describe_argument(source: Any) -> str:
    if hasattr(source, "shape") and hasattr(source, "dtype"):
        return f"{type(source).__name__} of {source.dtype} and shape {tuple(source.shape)}"
    return reprlib.repr(source)


def _accepts_bands(band_count: int, dtype: np.dtype, ranges: Ranges) -> bool:
    return band_count == len(ranges) if ranges else dtype == np.uint8 and band_count in (1, 3)


def _check_format(band_count: int, dtype: np.dtype, ranges: Ranges, name: object) -> None:
    if not _accepts_bands(band_count, dtype, ranges):
        expected = f"{len(ranges)} bands" if ranges else "8-bit grey or RGB images"
        raise UserError(
            f"{name} has {band_count} bands of {8 * dtype.itemsize} bits, but the model takes "
            f"{expected}. Pass images in the format of its training data, or train on images "
            "in this format."
        )
    if ranges and dtype == np.uint8 and not 2 < np.max(ranges) <= 255:
        raise _build_dtype_error(dtype, ranges, name)


def _build_dtype_error(dtype: np.dtype, ranges: Ranges, name: object) -> UserError:
    return UserError(
        f"{name} is {dtype}, but the model was trained on values up to {np.max(ranges):g}. "
        "Convert it to those units, or set INPUT.RANGES to the image's range."
    )


def _convert_to_model_format(
    pixels: np.ndarray, ranges: Ranges, name: object, nodata: float | None = None
) -> np.ndarray:
    _check_format(pixels.shape[2], pixels.dtype, ranges, name)
    if not ranges:
        return pixels if pixels.shape[2] == 3 else pixels.repeat(3, 2)
    is_8_bit_model = np.array_equal(ranges, [[0, 255]] * len(ranges))
    if pixels.dtype == np.uint16 and is_8_bit_model and pixels.max() > 255:
        raise _build_dtype_error(pixels.dtype, ranges, name)
    values = pixels.astype(np.float32)
    if nodata is not None:
        values[pixels == nodata] = np.nan
    if pixels.dtype.kind == "f":
        values[abs(values) >= MIN_FILL_MAGNITUDE] = np.nan
    return values


def _build_size_error(path: object) -> UserError:
    return UserError(
        f"{path} is over the limit of {MAX_PIXELS:,} pixels or {MAX_VALUES:,} values for one "
        "array. Save it as a TIFF, which training and `afa-d2 predict` read by window."
    )
