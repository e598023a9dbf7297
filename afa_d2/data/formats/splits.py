"""Dividing files into samples, and holding out a validation split."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise, product

import numpy as np

from ...utils.errors import UserError
from ...utils.file_io import compute_digest
from ..readers.images import MAX_PIXELS
from ..readers.labels import check_same_size
from ..readers.rasterization import VectorAnnotations
from ..readers.rasters import TIFF_SUFFIXES, Raster
from ..sample import Sample

_VALIDATION_FRACTION = 0.2
# A larger TIFF is divided into windows of at most this size, each of which counts as an image.
_MAX_UNDIVIDED_PIXELS = 1 << 25
_WINDOW_SIZE = 4096


def divide_sample(sample: Sample) -> Iterator[Sample]:
    """Yield a sample for each page of a TIFF stack, and for each window of a large TIFF."""
    if not sample.image_path.lower().endswith(TIFF_SUFFIXES):
        yield sample
        return
    try:
        image = Raster(sample.image_path, page=0)
    except UserError:  # which the scan reports
        yield sample
        return
    has_tiff_mask = not sample.annotations and sample.label_path.lower().endswith(TIFF_SUFFIXES)
    pages: Sequence[int | None] = [None]
    if image.page_count > 1 and has_tiff_mask:
        mask_page_count = Raster(sample.label_path, page=0).page_count
        if mask_page_count not in (1, image.page_count):
            raise UserError(
                f"{sample.image_path} has {image.page_count} pages, but {sample.label_path} has "
                f"{mask_page_count}. Give each page of the image one page of the mask."
            )
        pages = range(mask_page_count) if mask_page_count > 1 else pages
    for page, window in product(pages, _list_windows(sample, image, has_tiff_mask)):
        part = replace(sample, page=page, window=window)
        yield replace(part, key=sample.key + part.part_suffix)


def hold_out_validation(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Return the training and the validation samples: at least one, and at most a third.

    A sample's split depends on its key alone, so it stays when other images are added. Unedited
    predictions are not held out while other labels can be.
    """
    candidates = [sample for sample in samples if not sample.is_prediction]
    candidates = candidates if len(candidates) > 1 else list(samples)
    draws = {id(x): int(compute_digest([x.key])[:8], 16) / 2**32 for x in candidates}
    ordered_draws = sorted(draws.values())
    threshold = max(_VALIDATION_FRACTION, ordered_draws[0])
    threshold = min(threshold, ordered_draws[max(len(draws) // 3 - 1, 0)])
    return (
        [sample for sample in samples if draws.get(id(sample), 1) > threshold],
        [sample for sample in samples if draws.get(id(sample), 1) <= threshold],
    )


def _list_windows(
    sample: Sample, image: Raster, has_tiff_mask: bool
) -> list[tuple[int, ...] | None]:
    pixel_count = math.prod(image.size)
    is_geospatial = has_tiff_mask or isinstance(sample.annotations, VectorAnnotations)
    if pixel_count <= (_MAX_UNDIVIDED_PIXELS if is_geospatial else MAX_PIXELS):
        return [None]
    if has_tiff_mask:
        mask_size = Raster(sample.label_path, page=0).size
        check_same_size(mask_size, image.size, sample.label_path, sample.image_path)
    elif not sample.annotations:
        raise UserError(
            f"{sample.image_path} has over {MAX_PIXELS:,} pixels, so its mask must be a TIFF."
        )
    row_edges, column_edges = (
        np.linspace(0, side, math.ceil(side / _WINDOW_SIZE) + 1).astype(int).tolist()
        for side in image.size
    )
    return [
        (*rows, *columns) for rows, columns in product(pairwise(row_edges), pairwise(column_edges))
    ]
