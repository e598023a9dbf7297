"""Reading each image and mask of a dataset once, for everything that checking it needs."""

import hashlib
import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from ..utils.distributed import map_across_ranks
from ..utils.errors import UserError
from .catalog import Record
from .disk_cache import load_or_compute_array
from .label_space import Pixel
from .mask_encoding import MaskStatistics, compute_mask_statistics
from .prediction_marker import PREDICTION_KEY
from .readers.images import is_transparency, read_pil_pixels, read_raster_pixels
from .readers.labels import check_same_size, decode_label_source, open_label_source, read_labels
from .readers.masks import CLASSES_KEY, index_mask_values
from .readers.rasterization import has_background_strokes
from .readers.rasters import MIN_FILL_MAGNITUDE, Raster
from .readers.samples import open_image_file

RGB_IMAGE_TYPE = "8-bit grey or RGB pixels"
# A band's range excludes this fraction of each image's values at either end, such as hot pixels.
_OUTLIER_FRACTION = 0.001
_RANGE_SAMPLE_COUNT = 1 << 16
# Conventional no-data values, which are often stored without their tag.
_FILL_VALUES = (-999, -9999, -32767, -32768, -99999)
_MAX_GRID_OFFSET_PIXELS = 0.75


@dataclass
class SampleScan:
    """What one record's files contain. Fields that an error kept from being read are empty.

    Attributes:
        size, file_size: the (H, W) of the record's window, and of the entire image.
        image_type: `RGB_IMAGE_TYPE`, or such as "4 bands of uint16".
        ranges: each band's [low, high], NaN where it has no data. Empty for `RGB_IMAGE_TYPE`.
        has_fill_value: the image has an untagged no-data value.
        mask: the counts of its raw values or, if the record has a "label_space", of its labels.
        has_background_strokes: background is drawn explicitly, and not as holes.
        is_prediction: the mask has the metadata that ``afa-d2 predict`` writes.
    """

    errors: list[str] = field(default_factory=list)
    size: Sequence[int] = ()
    file_size: Sequence[int] = ()
    image_type: str = ""
    ranges: Sequence[Sequence[float]] = ()
    has_transparency: bool = False
    has_fill_value: bool = False
    image_checksum: int = 0
    mask_checksum: int = 0
    mask: MaskStatistics | None = None
    has_background_strokes: bool = False
    is_prediction: bool = False


def scan_records(records: Sequence[Record], title: str) -> list[SampleScan]:
    """Scan records, or load the result if no file has changed. Every rank must call this.

    Args:
        records: one without "file_name" has only its mask scanned.
        title: of the progress bar.
    """

    def compute_array() -> np.ndarray:
        return _serialize_scans(list(map_across_ranks(_scan_record, records, title)))

    return _deserialize_scans(load_or_compute_array("scan", records, compute_array))


def read_image_type(record: Record) -> str:
    """Return the `SampleScan.image_type` of one record; empty if its image cannot be read."""
    scan = SampleScan()
    with suppress(UserError):
        _scan_image(record, scan)
    return scan.image_type


def build_count_table(
    scans: Sequence[SampleScan], labels: dict[Pixel, int], class_count: int
) -> np.ndarray:
    """Return the (N, K + 3) array of `check_datasets`.

    Args:
        scans: of N records.
        labels: of the mask values, where K is ignored. Other values are not counted.
        class_count: K.
    """
    table = np.zeros((len(scans), class_count + 3), np.int64)
    for row, scan in zip(table, scans, strict=True):
        row[-2:] = scan.image_checksum, scan.mask_checksum
        for pixel, count in scan.mask.counts.items() if scan.mask else ():
            if pixel in labels:
                row[labels[pixel]] += count
    return table


def _scan_record(record: Record) -> SampleScan:
    scan = SampleScan()
    image_file = None
    try:
        if "file_name" in record:
            image_file = _scan_image(record, scan)
    except UserError as error:
        scan.errors.append(str(error))
    try:
        if "label_space" in record:
            _scan_labels(record, scan)
        elif "sem_seg_shapes" not in record or scan.size:
            _scan_raw_mask(record, scan, image_file)
    except UserError as error:
        scan.errors.append(str(error))
    return scan


def _scan_image(record: Record, scan: SampleScan) -> Any:
    """Return the open file."""
    file: Any = None if "read_image" in record else open_image_file(record)
    nodata = getattr(file, "nodata", None)
    if isinstance(file, Raster):
        pixels = read_raster_pixels(file, record.get("box"))
        if file.has_alpha and is_transparency(pixels[..., -1]):
            scan.has_transparency = not pixels[..., -1].all()
            pixels = pixels[..., :-1]
    elif isinstance(file, Image.Image):
        pixels = read_pil_pixels(file)
        has_alpha = "A" in file.getbands()
        scan.has_transparency = has_alpha and file.getchannel("A").getextrema() != (255, 255)
    else:
        pixels = record["read_image"](record)
    scan.size = pixels.shape[:2]
    scan.file_size = file.size if isinstance(file, Raster) else scan.size
    band_count = pixels.shape[2]
    if pixels.dtype == np.uint8 and band_count in (1, 3):
        scan.image_type = RGB_IMAGE_TYPE
    else:
        scan.image_type = f"{band_count} bands of {pixels.dtype.name}"
        scan.ranges, scan.has_fill_value = _measure_ranges(pixels, nodata)
    # Checkpoints store these checksums, which for a registered dataset are of the model's input.
    if "label_space" in record and scan.ranges:
        pixels = np.where(pixels == nodata, np.float32("nan"), pixels.astype(np.float32))
    elif "label_space" in record and band_count == 1:
        pixels = pixels.repeat(3, 2)
    scan.image_checksum = _compute_checksum(pixels)
    return file


def _scan_labels(record: Record, scan: SampleScan) -> None:
    labels = read_labels(record)
    raw_mask = index_mask_values(labels, lambda label: Pixel("grey", label))
    scan.mask = MaskStatistics(dict(zip(raw_mask.pixels, raw_mask.counts, strict=True)))
    scan.mask_checksum = _compute_checksum(labels)
    if scan.size:
        check_same_size(labels.shape, scan.size, record["sem_seg_file_name"], record["file_name"])


def _scan_raw_mask(record: Record, scan: SampleScan, image_file: Any) -> None:
    path = record["sem_seg_file_name"]
    annotations = record.get("sem_seg_shapes")
    if annotations:
        image_size = scan.file_size[0], scan.file_size[1]
        if annotations.stated_size not in (None, image_size):
            stated, actual = ("×".join(map(str, x)) for x in (annotations.stated_size, image_size))
            raise UserError(
                f"{path} is for {stated} pixels (height×width), but {record['file_name']} is "
                f"{actual} when upright by its EXIF tag. Use the image that was labeled."
            )
        record = record | {"image_size": image_size}
        scan.has_background_strokes = has_background_strokes(
            annotations, image_size, record.get("box")
        )
    file = open_label_source(record)
    raw_mask = decode_label_source(record, file, record.get("box"))
    scan.mask = compute_mask_statistics(raw_mask)
    scan.mask_checksum = _compute_checksum(raw_mask.compute_value_indices())
    if annotations:
        return
    tags = file.tags if isinstance(file, Raster) else file.info
    scan.is_prediction = CLASSES_KEY in tags or PREDICTION_KEY in tags
    if scan.size:
        check_same_size(raw_mask.size, scan.size, path, record["file_name"])
    if isinstance(file, Raster) and isinstance(image_file, Raster):
        _check_same_grid(file, image_file)


def _check_same_grid(mask: Raster, image: Raster) -> None:
    """A mask without a georeference is taken to be on its image's grid."""
    if not all(
        x.crs and not (x.transform.is_identity or x.transform.is_degenerate) for x in (mask, image)
    ):
        return
    mask_to_image = ~image.transform @ mask.transform
    height, width = mask.size
    offset = max(math.dist(mask_to_image @ x, x) for x in ((0, 0), (width, 0), (0, height)))
    if offset > _MAX_GRID_OFFSET_PIXELS:
        raise UserError(
            f"{mask.path} is georeferenced {offset:,.1f} pixels away from {image.path}. Resample "
            "the mask to the image's grid, or correct its georeference."
        )


def _measure_ranges(pixels: np.ndarray, nodata: float | None) -> tuple[list[list[float]], bool]:
    """Also return whether an untagged fill value was excluded."""
    band_count = pixels.shape[2]
    if pixels.dtype == np.uint8:
        return [[0, 255]] * band_count, False
    stride = max(int((pixels[..., 0].size / _RANGE_SAMPLE_COUNT) ** 0.5), 1)
    ranges = []
    has_fill_value = False
    for band in pixels[::stride, ::stride].reshape(-1, band_count).T:
        values = band[np.isfinite(band) & (band != nodata)].astype(float)
        is_fill = abs(values) >= MIN_FILL_MAGNITUDE
        lowest = values[~is_fill].min(initial=0)
        # It is a measurement if other values come close to it.
        if lowest in _FILL_VALUES and values[values > lowest].min(initial=0) > lowest / 2:
            is_fill |= values == lowest
        has_fill_value |= bool(is_fill.any())
        quantiles = [_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION]
        ranges.append(
            [np.nan] * 2 if is_fill.all() else np.quantile(values[~is_fill], quantiles).tolist()
        )
    return ranges, has_fill_value


def _compute_checksum(pixels: np.ndarray) -> int:
    digest = hashlib.sha1(np.ascontiguousarray(pixels).data, usedforsecurity=False).digest()
    return int.from_bytes(digest[:7], "little")


def _serialize_scans(scans: Sequence[SampleScan]) -> np.ndarray:
    """Each distinct mask value is stored once."""
    indices: dict[Pixel, int] = {}
    rows = []
    for scan in scans:
        mask = scan.mask and (
            [(indices.setdefault(x, len(indices)), count) for x, count in scan.mask.counts.items()],
            scan.mask.flat_grey_count,
        )
        rows.append(vars(scan) | {"mask": mask})
    return np.frombuffer(json.dumps([list(indices), rows]).encode(), np.uint8)


def _deserialize_scans(array: np.ndarray) -> list[SampleScan]:
    stored_pixels, rows = json.loads(array.tobytes())
    pixels = [
        Pixel(form, x, color and tuple(color), *rest) for form, x, color, *rest in stored_pixels
    ]
    for row in rows:
        if row["mask"]:
            counts, flat_grey_count = row["mask"]
            row["mask"] = MaskStatistics({pixels[index]: n for index, n in counts}, flat_grey_count)
    return [SampleScan(**row) for row in rows]
