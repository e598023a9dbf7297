"""Prostate MRI, slice by slice: PROMISE12 and the Medical Segmentation Decathlon's Task05.

Neither has a validation split, so "val" is every case whose number is a multiple of five.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...utils.errors import UserError
from ..catalog import Record, register_dataset
from ..label_space import LabelSpace
from ..readers.volumes import (
    VOLUME_SUFFIXES,
    check_same_grid,
    list_volume_files,
    read_label_volume,
    read_scan,
)
from .files import index_files_by_id, require_counterparts, require_directory

GLAND = LabelSpace(("background", "prostate"), ((0, 0, 0), (255, 80, 60)))
ZONES = LabelSpace(
    ("background", "peripheral zone", "transition zone"), ((0, 0, 0), (255, 80, 60), (60, 160, 255))
)
_LABEL_SUFFIX = "_segmentation"


class CaseFiles(NamedTuple):
    """Paths by case name."""

    scans: dict[str, Path]
    labels: dict[str, Path]  # empty for an unlabelled test set


def load_split(
    find_cases: Callable[[bool], CaseFiles],
    label_space: LabelSpace,
    modality_count: int,
    split: str,
) -> list[Record]:
    """Return a record for each slice, whose "file_name" is the scan's path plus ``#<slice>``.

    Args:
        find_cases: returns the test cases for True, and the training cases for False.
        label_space: the dataset's classes.
        modality_count: the number of modalities that every scan must have.
        split: "train", "val", "trainval" or "test".
    """
    case_files = find_cases(split == "test")
    records = []
    for case, scan_path in sorted(case_files.scans.items()):
        case_number = int(re.sub(r"\D", "", case) or 1)
        case_split = "val" if case_number % 5 == 0 else "train"
        if split in ("train", "val") and split != case_split:
            continue
        label_path = case_files.labels.get(case)
        records += _load_case(case, scan_path, label_path, label_space, modality_count)
    return records


def _load_case(
    case: str,
    scan_path: Path,
    label_path: Path | None,
    label_space: LabelSpace,
    modality_count: int,
) -> list[Record]:
    scan = read_scan(scan_path)
    if scan.voxels.shape[3] != modality_count:
        raise UserError(
            f"{scan_path} has {scan.voxels.shape[3]} modalities, but this dataset has "
            f"{modality_count}. Unpack it again."
        )
    fields: Record = {
        "image_id": case,
        "whole_file_name": str(scan_path),
        "read_image": _read_slice,
    }
    paths = [scan_path]
    if label_path:
        labels = read_label_volume(label_path, label_space)
        check_same_grid(labels.geometry, scan.geometry, label_path, scan_path)
        fields["sem_seg_file_name"] = str(label_path)
        fields["read_labels"] = _read_slice_labels
        paths.append(label_path)
    # The cache key covers every "*file_name" field, so this adds a MetaImage header's .raw file.
    fields["voxels"] = {
        f"{index}_file_name": str(list_volume_files(path)[-1]) for index, path in enumerate(paths)
    }
    return [
        fields | {"file_name": f"{scan_path}#{index}", "slice": index}
        for index in range(len(scan.voxels))
    ]


def _find_promise12_cases(is_test: bool) -> CaseFiles:
    subdirectory = "test_data" if is_test else "training_data"
    archive = f"PROMISE12's {subdirectory}.zip"
    directory = require_directory(archive, f"PROMISE12/{subdirectory}")
    files = _require_volumes(directory, archive)
    scans = {case: path for case, path in files.items() if not case.endswith(_LABEL_SUFFIX)}
    labels = index_files_by_id(directory, _LABEL_SUFFIX, suffixes=VOLUME_SUFFIXES)
    if labels or not is_test:
        require_counterparts(scans, labels, directory, archive)
        require_counterparts(labels, scans, directory, archive)
    return CaseFiles(scans, labels)


def _find_decathlon_cases(is_test: bool) -> CaseFiles:
    archive = "Task05_Prostate.tar"
    if is_test:
        scan_directory = require_directory(archive, "Task05_Prostate/imagesTs")
        return CaseFiles(_require_volumes(scan_directory, archive), labels={})
    scan_directory = require_directory(archive, "Task05_Prostate/imagesTr")
    label_directory = require_directory(archive, "Task05_Prostate/labelsTr")
    scans = _require_volumes(scan_directory, archive)
    labels = _require_volumes(label_directory, archive)
    require_counterparts(scans, labels, label_directory, archive)
    require_counterparts(labels, scans, scan_directory, archive)
    return CaseFiles(scans, labels)


def _require_volumes(directory: Path, archive: str) -> dict[str, Path]:
    if files := index_files_by_id(directory, suffixes=VOLUME_SUFFIXES):
        return files
    raise UserError(f"{directory} contains no NIfTI or MetaImage volumes. Unpack {archive} there.")


def _read_slice(record: Record) -> np.ndarray:
    return read_scan(record["whole_file_name"]).get_rgb_slice(record["slice"])


def _read_slice_labels(record: Record) -> np.ndarray:
    volume = read_label_volume(record["sem_seg_file_name"], record["label_space"])
    return volume.voxels[record["slice"]]


def _register_splits(
    name: str,
    find_cases: Callable[[bool], CaseFiles],
    label_space: LabelSpace,
    modalities: Sequence[str],
) -> None:
    for split in ("train", "val", "trainval", "test"):
        load_records = partial(load_split, find_cases, label_space, len(modalities), split)
        register_dataset(
            f"afa_{name}_{split}", load_records, label_space, "afa_volumes", modalities=modalities
        )


_register_splits("promise12", _find_promise12_cases, GLAND, modalities=("T2",))
_register_splits("msd_prostate", _find_decathlon_cases, ZONES, modalities=("T2", "ADC"))
