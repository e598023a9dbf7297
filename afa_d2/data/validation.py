"""Validating a run's datasets before training: errors that stop it, and warnings."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..utils.dataset_names import get_display_name
from ..utils.errors import UserError, format_truncated_list
from .band_ranges import find_type_mismatch, summarize_bands
from .catalog import Record, get_label_space, get_metadata, get_records
from .formats.registration import get_dataset_info
from .label_space import BACKGROUND_NAMES
from .readers.images import Ranges
from .records import load_records
from .scan import RGB_IMAGE_TYPE, build_count_table, read_image_type, scan_records

logger = logging.getLogger(__name__)

_MAX_REPORTED_ERRORS = 50
_VOID_NAMES = {"void", "unlabeled", "unlabelled", "unknown", "undefined", "nodata", "no data"}
# The columns after the pixel counts in the arrays of `check_datasets`.
_IMAGE_CHECKSUM_COLUMN = -2
_LABEL_CHECKSUM_COLUMN = -1


class DatasetReport(NamedTuple):
    """Messages for the user. The field names are keys of ``check-data --json``."""

    decided: list[str]  # the detected layout, splits and mask encoding
    warnings: list[str]  # valid data that is probably unintended

    def log(self) -> None:
        for line in self.decided:
            logger.info("%s", line)
        for line in self.warnings:
            logger.warning("%s", line)

    def format_text(self) -> str:
        lines = self.decided + [f"Warning: {warning}" for warning in self.warnings]
        return "".join(f"{line}\n" for line in lines)


def check_datasets(dataset_names: Sequence[str]) -> dict[str, np.ndarray]:
    """Read every image and mask of the datasets. Every rank must call this.

    A valid dataset is not read again until one of its files changes.

    Args:
        dataset_names: registered datasets.

    Returns:
        An (N, K + 3) array for each labelled dataset. An image's row has the pixel count of each
        class, the ignored pixel count, the image's checksum and the labels' checksum.

    Raises:
        UserError: with one line for each error in any of the datasets.
    """
    counts = {}
    errors = []
    for name in dict.fromkeys(dataset_names):
        try:
            if dataset_info := get_dataset_info(name):
                errors += dataset_info.errors[get_metadata(name)["split"]]
                if not errors:
                    get_records(name)  # raises if the split is empty
                counts[name] = dataset_info.counts[get_metadata(name)["split"]]
            elif "sem_seg_file_name" in (records := load_records(name))[0]:
                counts[name] = _check_records(name, records, errors)
        except UserError as error:
            errors.append(str(error))
    errors = list(dict.fromkeys(errors))
    if len(errors) > _MAX_REPORTED_ERRORS:
        errors[_MAX_REPORTED_ERRORS:] = [f"... and {len(errors) - _MAX_REPORTED_ERRORS} more."]
    if errors:
        raise UserError("\n  ".join(["The data has these problems:", *errors]))
    return counts


def measure_band_ranges(name: str) -> Ranges:
    """Return a dataset's ``INPUT.RANGES``, which are empty for 8-bit grey or RGB images."""
    if dataset_info := get_dataset_info(name):
        return dataset_info.ranges
    if any(read_image_type(record) == RGB_IMAGE_TYPE for record in get_records(name)[:1]):
        return ()
    records = load_records(name)
    return summarize_bands(records, scan_records(records, f"Checking {name}")).ranges


def build_dataset_report(
    counts: Mapping[str, np.ndarray], train_names: Sequence[str], test_names: Sequence[str]
) -> DatasetReport:
    """Describe how the data is read, and warn of probable labelling and split errors.

    Args:
        counts: the result of `check_datasets`.
        train_names: the training datasets.
        test_names: the evaluation datasets.

    Raises:
        UserError: if the training labels contain fewer than two classes.
    """
    dataset_info = get_dataset_info(next(iter(counts), ""))
    report = DatasetReport(
        decided=dataset_info.description if dataset_info else [],
        warnings=list(dataset_info.warnings) if dataset_info else [],
    )
    train_names = [name for name in train_names if name in counts]
    if not train_names:
        return report
    class_names = get_label_space(train_names[0]).names
    train_counts = np.vstack([counts[name] for name in train_names])
    pixel_counts = train_counts[:, : len(class_names)].sum(0)
    report.warnings.extend(_check_class_distribution(class_names, pixel_counts))
    for name in test_names:
        if name in counts and name not in train_names:
            report.warnings.extend(_check_train_overlap(name, counts[name], train_counts))
    return report


def _check_class_distribution(
    class_names: Sequence[str], pixel_counts: np.ndarray
) -> Iterator[str]:
    """Yield warnings for the (K,) ``pixel_counts`` of the training set."""
    present_names = [name for name, count in zip(class_names, pixel_counts, strict=False) if count]
    if len(present_names) < 2:
        raise UserError(
            "The training labels contain only one class, "
            f"{format_truncated_list(present_names) or 'or none'}, but training needs at least "
            "two. If the masks store another class as 255, which is ignored by default, number "
            "the lines of classes.txt: `0 background`, `255 object`."
        )
    if absent_names := [name for name in class_names if name not in present_names]:
        yield (
            f"No training pixel is of the class {format_truncated_list(absent_names, 12)}, so it "
            "is never learned. The class list may be off by one: it may have a title, or the mask "
            "values may start at 1."
        )
    starts_with_background = class_names[0].casefold() in BACKGROUND_NAMES
    is_second_class_dominant = pixel_counts[1] > max(pixel_counts.sum() / 2, 4 * pixel_counts[0])
    if starts_with_background and len(class_names) > 2 and is_second_class_dominant:
        yield (
            f"Most pixels are {class_names[1]}, and few are {class_names[0]}. If the mask values "
            f"start at 1, the class list is off by one and {class_names[-1]} is never seen: "
            "number its lines from 1, and add `0 ignore`."
        )
    if void_names := [name for name in present_names if name.casefold().strip("_") in _VOID_NAMES]:
        yield (
            f"{format_truncated_list(void_names)} is trained as a class. To exclude its pixels, "
            "name it `ignore`."
        )


def _check_train_overlap(
    test_name: str, test_counts: np.ndarray, train_counts: np.ndarray
) -> Iterator[str]:
    """Yield a warning if images of the dataset ``test_name`` are also training images."""
    is_duplicate = np.isin(
        test_counts[:, _IMAGE_CHECKSUM_COLUMN], train_counts[:, _IMAGE_CHECKSUM_COLUMN]
    )
    if is_duplicate.any():
        records = get_records(test_name)
        paths = [records[index]["file_name"] for index in np.flatnonzero(is_duplicate)]
        yield (
            f"{len(paths)} of the {len(records)} images of {get_display_name(test_name)} are also "
            f"training images, which inflates its metrics: {format_truncated_list(paths)}."
        )


def _check_records(name: str, records: Sequence[Record], errors: list[str]) -> np.ndarray:
    """Return a registered dataset's counts, and append to ``errors``."""
    scans = scan_records(records, f"Checking {name}")
    errors += [error for scan in scans for error in scan.errors]
    if mismatch := find_type_mismatch(records, scans, summarize_bands(records, scans).image_type):
        errors.append(mismatch)
    class_count = len(records[0]["label_space"])
    pixels = {pixel for scan in scans if scan.mask for pixel in scan.mask.counts}
    labels = {pixel: min(int(pixel.value or 0), class_count) for pixel in pixels}
    return build_count_table(scans, labels, class_count)
