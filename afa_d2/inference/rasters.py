"""Tiled prediction of a GeoTIFF of any size, into GeoTIFFs on the same pixel grid."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from tqdm import tqdm

from ..data import LabelSpace
from ..data.readers.images import fits_in_one_array, load_array, open_windowed, read_window
from ..data.readers.masks import CLASSES_KEY, encode_classes_tag
from ..data.readers.rasters import TIFF_SUFFIXES, Box, Raster, Windowed, open_with_gdal
from ..utils.errors import UserError
from .georeference import read_georeference
from .logits import CONFIDENCE_SCALE, Logits
from .predictor import Predictor
from .results import MAX_OVERLAY_SIZE, Result
from .sliding_window import predict_sliding_window

_MAX_PREVIEW_VALUES = 1 << 24
_BLOCK_SIZE = 4096


class RasterPreview(NamedTuple):
    """A raster and its prediction, downsampled for visualization. ``image`` is (h, w, C)."""

    image: np.ndarray
    result: Result


def open_as_raster(path: Path) -> Raster | None:
    """Open a TIFF that is georeferenced or too large for one array. Return None for other files."""
    if path.suffix.lower() in TIFF_SUFFIXES:
        with suppress(UserError):  # the error is reported when the file is read as an image
            raster = Raster(path)
            is_large = not fits_in_one_array((*raster.size, raster.band_count))
            if is_large or read_georeference(path).is_defined:
                return raster
    return None


def predict_raster(
    predictor: Predictor, raster: Raster, labels_path: Path, confidence_path: Path | None
) -> RasterPreview:
    """Predict a raster tile by tile. Its no-data pixels are no-data in the outputs.

    Args:
        predictor: of a segmentation model.
        raster: the input.
        labels_path: the GeoTIFF to write the labels to.
        confidence_path: the GeoTIFF to write the confidence to, in 1-255 with 0 for no data.
    """
    label_space = predictor.label_space
    band_count = len(predictor.ranges)
    height, width = raster.size
    image = open_windowed(raster, predictor.ranges)

    def predict_box(box: Any) -> Logits:
        tile = Windowed(image.read, box)
        if not raster.has_data(box, band_count).any():
            return Logits.from_values(
                predictor.backend.create_zero_logits(len(label_space)), tile.shape
            )
        return predictor.predict_logits(load_array(tile, raster.path)[None])[0]

    # Slicing this returns a box instead of pixels, so that a tile without data is not loaded.
    boxes: Any = Windowed(_return_box, image.box)
    tiles = predict_sliding_window(
        predict_box,
        boxes,
        tile_size=predictor.compute_tile_size(height, width),
        alignment=predictor.backend.tile_alignment,
    )
    with ExitStack() as stack:
        labels_file = stack.enter_context(_create_label_geotiff(labels_path, raster, label_space))
        if confidence_path:
            confidence_file = stack.enter_context(
                create_geotiff_like(raster, confidence_path, np.uint8, nodata=0)
            )
        progress_bar = stack.enter_context(
            tqdm(desc=Path(raster.path).name, total=height * width, unit="px", unit_scale=True)
        )
        for window, logits in tiles:
            box = boxes[window]
            has_data = raster.has_data(box, band_count)
            if has_data.any():
                file_window = convert_to_rasterio_window(box)
                labels = np.where(has_data, logits.compute_labels(label_space), label_space.ignore)
                labels_file.write(labels, 1, window=file_window)
                if confidence_path:
                    confidence = logits.compute_confidence(predictor.backend.is_softmax)
                    confidence = cv2.convertScaleAbs(confidence, alpha=255 / CONFIDENCE_SCALE)
                    confidence_file.write(confidence.clip(1) * has_data, 1, window=file_window)
            progress_bar.update(has_data.size)
    return _read_preview(predictor, raster, labels_path)


@contextmanager
def create_geotiff_like(
    reference: Raster, path: Path, dtype: Any, nodata: float | None, band_count: int = 1
) -> Iterator[Any]:
    """Open a new rasterio dataset for writing, and verify on exit that it is readable.

    Args:
        reference: provides the size and the georeference.
        path: the GeoTIFF to create.
        dtype: of its pixels.
        nodata: its no-data value.
        band_count: its number of bands.
    """
    height, width = reference.size
    with open_with_gdal(
        path,
        "w",
        driver="GTiff",
        height=height,
        width=width,
        count=band_count,
        dtype=dtype,
        nodata=nodata,
        tiled=True,
        compress="deflate",
        zlevel=1,
        bigtiff="if_safer",
        **read_georeference(reference.path).get_creation_options(),
    ) as dataset:
        yield dataset
    try:  # GDAL only logs a write that fails while the file is closed
        written = Raster(path)
        for box in iterate_blocks(reference):
            written.read(box)
    except UserError as error:
        raise OSError("it cannot be read back") from error


def iterate_blocks(raster: Raster) -> Iterator[Box]:
    """Yield (top, bottom, left, right) boxes that partition ``raster``."""
    height, width = raster.size
    for top in range(0, height, _BLOCK_SIZE):
        for left in range(0, width, _BLOCK_SIZE):
            yield top, min(top + _BLOCK_SIZE, height), left, min(left + _BLOCK_SIZE, width)


def convert_to_rasterio_window(box: Box) -> tuple[tuple[int, int], tuple[int, int]]:
    top, bottom, left, right = box
    return (top, bottom), (left, right)


def _return_box(box: Box) -> Any:
    return box


@contextmanager
def _create_label_geotiff(path: Path, reference: Raster, label_space: LabelSpace) -> Iterator[Any]:
    with create_geotiff_like(reference, path, label_space.dtype, label_space.ignore) as dataset:
        dataset.update_tags(**{CLASSES_KEY: encode_classes_tag(label_space)})
        dataset.write_colormap(1, dict(enumerate(label_space.colors)))
        yield dataset


def _read_preview(predictor: Predictor, raster: Raster, labels_path: Path) -> RasterPreview:
    max_size = min(MAX_OVERLAY_SIZE, (_MAX_PREVIEW_VALUES / raster.band_count) ** 0.5)
    scale = min(max_size / max(raster.size), 1)
    size = [max(round(length * scale), 1) for length in raster.size]
    image = read_window(raster, predictor.ranges, None, size)
    labels = Raster(labels_path).read(None, size)[..., 0]
    return RasterPreview(
        image, Result(predictor.convert_to_rgb(image), labels, predictor.label_space)
    )
