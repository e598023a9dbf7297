"""Encoding of labels with the mask values of the training dataset, for ``--also own``."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from ..data.label_space import LabelSpace
from ..data.prediction_marker import PREDICTION_KEY
from ..data.readers.rasters import Raster
from .rasters import convert_to_rasterio_window, create_geotiff_like, iterate_blocks

_OPAQUE_BLACK = (0, 0, 0, 255)


class DatasetMaskEncoder:
    """Maps class indices to the values or colors that the dataset's masks store."""

    def __init__(self, label_space: LabelSpace) -> None:
        self._lookup_table = _build_lookup_table(label_space)
        is_single_channel = self._lookup_table.shape[1] == 1
        self._palette = _build_palette(label_space) if is_single_channel else {}

    @property
    def needs_tiff(self) -> bool:
        """Whether the values are signed or floating-point, which PNG cannot store."""
        return self._lookup_table.dtype.kind != "u"

    def encode(self, labels: np.ndarray, suffix: str) -> bytes:
        """Return the content of a mask file.

        Args:
            labels: (H, W) class indices.
            suffix: ".png" or ".tif".
        """
        pixels = self._lookup_table[labels]
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        if self._palette:
            colors = [self._palette.get(index, _OPAQUE_BLACK) for index in range(256)]
            image.putpalette([channel for color in colors for channel in color], "RGBA")
        buffer = io.BytesIO()
        metadata = PngImagePlugin.PngInfo()
        metadata.add_text(PREDICTION_KEY, "true")
        image.save(buffer, "PNG" if suffix == ".png" else "TIFF", pnginfo=metadata)
        return buffer.getvalue()

    def write_raster(self, label_raster: Raster, path: Path) -> None:
        """Convert a raster block by block. The largest unused value marks no-data pixels.

        Args:
            label_raster: holds class indices.
            path: the GeoTIFF to write.
        """
        table = self._lookup_table
        class_count, band_count = table.shape
        max_value = 65535 if table.dtype.kind == "f" else np.iinfo(table.dtype).max
        nodata = next(value for value in range(max_value, -1, -1) if value not in table)
        table = np.vstack([table, np.full_like(table[:1], nodata)])
        with create_geotiff_like(label_raster, path, table.dtype, nodata, band_count) as dataset:
            dataset.update_tags(**{PREDICTION_KEY: "true"})
            if self._palette:
                dataset.write_colormap(1, self._palette)
            for box in iterate_blocks(label_raster):
                labels = np.minimum(label_raster.read(box)[..., 0], class_count)
                bands = np.moveaxis(table[labels], 2, 0)
                dataset.write(bands, window=convert_to_rasterio_window(box))


def _build_lookup_table(label_space: LabelSpace) -> np.ndarray:
    """Return (K, channels): each class's value in the smallest exact dtype, or its RGB or RGBA."""
    mask_values = label_space.get_mask_values()
    has_colors = any(entry.form == "color" for entry in mask_values)
    has_duplicate_values = len({entry.value for entry in mask_values}) < len(mask_values)
    if has_colors or has_duplicate_values:
        colors = []
        for entry in mask_values:
            red, green, blue = entry.color or (entry.value, entry.value, entry.value)
            colors.append((red, green, blue, entry.alpha))
        rgba = np.array(colors, np.uint8)
        is_opaque = (rgba[:, 3] == 255).all()
        return rgba[:, :3] if is_opaque else rgba
    values = np.array([[entry.value] for entry in mask_values], float)
    for dtype in (np.uint8, np.uint16, np.int32):
        if (values.astype(int).astype(dtype) == values).all():
            return values.astype(dtype)
    return values.astype(np.float32)


def _build_palette(label_space: LabelSpace) -> dict[int, tuple[int, ...]]:
    """Return the RGBA color of each palette index that a class uses."""
    return {
        int(entry.value or 0): (*entry.color, entry.alpha)
        for entry in label_space.get_mask_values()
        if entry.form == "palette" and entry.color
    }
