"""Windowed reading of TIFFs of any size, dtype and band count, through rasterio."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ...utils.errors import UserError

TIFF_SUFFIXES = (".tif", ".tiff")
MAX_BANDS = 512
# A floating-point value this large is a fill value for no data, such as -3.4e38, even if untagged.
MIN_FILL_MAGNITUDE = np.float32(1e30)
MAX_RASTER_SIZE = 1_000_000
# A window as top, bottom, left and right, in pixels. Bottom and right are exclusive.
Box = Sequence[int]


@contextmanager
def open_with_gdal(
    path: str | Path, mode: str = "r", page: int | None = None, **options: Any
) -> Iterator[Any]:
    """Open a local file as a rasterio dataset.

    Args:
        path: made absolute, so that it is never parsed as a URL.
        mode: "r" or "w".
        page: of a TIFF stack, counted from 0.
        options: passed to `rasterio.open`.
    """
    import rasterio  # slow to import

    name = Path(os.path.abspath(path))
    # By default GDAL caches up to 5% of the machine's memory, and lists the file's directory.
    with (
        rasterio.Env(GDAL_CACHEMAX=128 << 20, GDAL_DISABLE_READDIR_ON_OPEN="TRUE"),
        rasterio.open(f"GTIFF_DIR:{page + 1}:{name}" if page else name, mode, **options) as file,
    ):
        yield file


class Raster:
    """A raster file's metadata, with lazy access to its pixels. It keeps no file handle open."""

    def __init__(self, path: str | Path, driver: str = "GTiff", page: int | None = None) -> None:
        """
        Args:
            path: a local file.
            driver: the GDAL driver. It is never detected, since some of GDAL's formats can
                reference other files and hosts.
            page: of a TIFF stack, counted from 0. None requires the file to have only one.
        """
        self.path = path
        self.driver = driver
        self.page = page
        with self._open_dataset() as file:
            self.size = (file.height, file.width)
            self.band_count = file.count
            self.dtype = np.dtype(file.dtypes[0].replace("complex_int16", "complex64"))
            self.nodata = file.nodata
            self.crs = file.crs
            self.transform = file.transform
            self.gcps = file.gcps
            self.tags = file.tags()
            interpretations = [interpretation.name for interpretation in file.colorinterp]
            self.palette = file.colormap(1) if interpretations[0] == "palette" else None
            self.has_alpha = self.band_count in (2, 4) and interpretations[-1] == "alpha"
            structure = file.tags(ns="IMAGE_STRUCTURE") | file.tags(1, ns="IMAGE_STRUCTURE")
            self.bit_depth = int(structure.get("NBITS", 8 * self.dtype.itemsize))
            self.is_white_zero = structure.get("MINISWHITE") == "YES"
            self.page_count = max(len(file.subdatasets), 1)  # known only on the first page
            has_mask = any(flags[0].name == "per_dataset" for flags in file.mask_flag_enums)
            self.may_lack_data = has_mask or self.nodata is not None or self.dtype.kind == "f"
        if self.page_count > 1 and page is None:
            raise UserError(
                f"{path} has several pages, which may be slices or channels. Give slices a mask "
                "with as many pages or save them as separate files, or save channels "
                " as the bands of one page."
            )
        if self.band_count > MAX_BANDS:
            raise UserError(f"{path} has {self.band_count} bands, but the limit is {MAX_BANDS}.")
        if max(self.size) > MAX_RASTER_SIZE:
            raise UserError(
                f"{path} has size {self.size}, but the limit is {MAX_RASTER_SIZE:,} pixels in "
                "height and in width."
            )
        if self.dtype.kind == "c":
            raise UserError(f"{path} has {self.dtype} pixels, but only real values are supported.")

    @property
    def box(self) -> Box:
        """The window that covers the entire raster."""
        return 0, self.size[0], 0, self.size[1]

    def read(self, box: Box | None = None, size: Sequence[int] | None = None) -> np.ndarray:
        """Return the stored values as (H, W, bands).

        Args:
            box: the window to read; the entire raster by default.
            size: an (H, W) to subsample the window to.
        """
        top, bottom, left, right = box or self.box
        height, width = size or (bottom - top, right - left)
        pixels = np.empty((height, width, self.band_count), self.dtype)
        with self._open_dataset() as file:
            file.read(out=pixels.transpose(2, 0, 1), window=((top, bottom), (left, right)))
        return pixels

    def has_data(self, box: Box, band_count: int = 0) -> np.ndarray:
        """Return (H, W) bool: false where a pixel is no-data, masked or NaN in every band.

        Args:
            box: the window to read.
            band_count: the number of bands that the model takes. If that includes the alpha band,
                it is a measurement, such as near infrared, and masks nothing.
        """
        if self.has_alpha and band_count == self.band_count:
            is_valid = (self.read(box) != self.nodata).any(2)
        else:
            top, bottom, left, right = box
            with self._open_dataset() as file:
                is_valid = file.dataset_mask(window=((top, bottom), (left, right))) > 0
        if self.dtype.kind == "f":
            is_valid &= (abs(self.read(box)) < MIN_FILL_MAGNITUDE).any(2)
        return is_valid

    @contextmanager
    def _open_dataset(self) -> Iterator[Any]:
        from rasterio.errors import RasterioError

        try:
            with open_with_gdal(self.path, driver=self.driver, page=self.page) as file:
                yield file
        except RasterioError as error:
            reason = error.__cause__ or error
            raise UserError(f"Cannot read {self.path}: {reason}. Replace or remove it.") from error


class Windowed:
    """A lazy array, of which only the window ``[rows, columns]`` is read when it is sliced."""

    def __init__(
        self, read_window: Callable[[Box], np.ndarray], box: Box, channel_shape: Sequence[int] = ()
    ) -> None:
        """
        Args:
            read_window: returns the pixels of a window, in the file's coordinates.
            box: the part of the file that this array covers.
            channel_shape: the dimensions after height and width.
        """
        self.read = read_window
        self.box = box
        top, bottom, left, right = box
        self.shape = (bottom - top, right - left, *channel_shape)

    def __getitem__(self, window: tuple[slice, slice]) -> np.ndarray:
        rows, columns = window
        top, bottom, _ = rows.indices(self.shape[0])
        left, right, _ = columns.indices(self.shape[1])
        row_offset, _, column_offset, _ = self.box
        box = (row_offset + top, row_offset + bottom, column_offset + left, column_offset + right)
        return self.read(box)
