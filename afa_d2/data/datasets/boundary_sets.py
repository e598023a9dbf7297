"""BSDS500 as released, and BSDS500, PASCAL and NYUDv2 as the file lists that RCF distributes."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from ...utils.errors import UserError, format_truncated_list
from ...utils.file_io import read_text
from ..catalog import Record, register_dataset
from ..readers.boundaries import BOUNDARY, read_boundary_labels
from .files import (
    build_paired_records,
    index_files_by_id,
    require_counterparts,
    require_directory,
    require_files,
)

# Record fields that define a training edge: marked by 30% of the annotators, or by all of them.
_CONSENSUS_READER = {
    "read_labels": partial(read_boundary_labels, edge_threshold=77, weak_edge_label=BOUNDARY.ignore)
}
_UNANIMOUS_READER = {
    "read_labels": partial(read_boundary_labels, edge_threshold=255, weak_edge_label=0)
}
# The matching distance as a fraction of the image's diagonal, and the radius of RCF's NMS.
BSDS_PROTOCOL = {"tolerance": 0.0075, "nms_radius": 2}
NYUD_PROTOCOL = {"tolerance": 0.011, "nms_radius": 4}

_BSDS_ARCHIVE = "the BSDS500 directory of BSR_bsds500.tgz"
_BSDS_ROOTS = ("BSDS500/data", "BSDS500/BSDS500/data", "BSR/BSDS500/data")
_NYUD_LABEL_ARCHIVE = "the groundTruth directory of Gupta et al.'s NYUDv2 benchmark data"
_NYUD_LABEL_DIRECTORIES = ("NYUD/test/groundTruth", "NYUD/groundTruth", "NYUD/test/GT")


def load_bsds500(split: str) -> list[Record]:
    """Return the records of "train", "val" or "test" of the official release."""
    image_directory = _find_bsds_directory("images", split)
    label_directory = _find_bsds_directory("groundTruth", split)
    images = require_files(image_directory, _BSDS_ARCHIVE)
    labels = _index_label_files(label_directory)
    require_counterparts(images, labels, label_directory, _BSDS_ARCHIVE)
    require_counterparts(labels, images, image_directory, _BSDS_ARCHIVE)
    return [record | _CONSENSUS_READER for record in build_paired_records(images, labels)]


def load_train_list(list_name: str, archive_stem: str, label_reader: Record) -> list[Record]:
    """Return the records of one of RCF's training lists.

    Args:
        list_name: a file of ``image label`` lines, relative to the datasets root.
        archive_stem: names RCF's archive in error messages.
        label_reader: the "read_labels" field of every record.
    """
    return [
        {"file_name": str(image), "sem_seg_file_name": str(label), **label_reader}
        for image, label in _read_file_list(list_name, archive_stem, column_count=2)
    ]


def load_bsds500_test_list() -> list[Record]:
    """Return RCF's BSDS500 test images, with the official ground truth."""
    records = _load_test_list(
        list_name="BSDS500/HED-BSDS/test.lst",
        archive_stem="HED-BSDS",
        label_directory=_find_bsds_directory("groundTruth", "test"),
        label_archive=_BSDS_ARCHIVE,
    )
    return [record | _CONSENSUS_READER for record in records]


def load_nyud_test_list(modality: str) -> list[Record]:
    """Return RCF's NYUDv2 test records, for the ``modality`` "image" or "hha"."""
    records = _load_test_list(
        list_name=f"NYUD/{modality}-test.lst",
        archive_stem="NYUD",
        label_directory=require_directory(_NYUD_LABEL_ARCHIVE, *_NYUD_LABEL_DIRECTORIES),
        label_archive=_NYUD_LABEL_ARCHIVE,
    )
    return [record | _UNANIMOUS_READER for record in records]


def _find_bsds_directory(subdirectory: str, split: str) -> Path:
    candidates = [f"{root}/{subdirectory}/{split}" for root in _BSDS_ROOTS]
    return require_directory(_BSDS_ARCHIVE, *candidates)


def _index_label_files(directory: Path) -> dict[str, Path]:
    mat_files = index_files_by_id(directory, suffixes=[".mat"])
    return mat_files or index_files_by_id(directory, suffixes=[".png"])


def _load_test_list(
    list_name: str, archive_stem: str, label_directory: Path, label_archive: str
) -> list[Record]:
    rows = _read_file_list(list_name, archive_stem, column_count=1)
    images = {image.stem: image for (image,) in rows}
    labels = _index_label_files(label_directory)
    require_counterparts(images, labels, label_directory, label_archive)
    return build_paired_records(images, labels)


def _read_file_list(list_name: str, archive_stem: str, column_count: int) -> list[list[Path]]:
    archive = f"RCF's {archive_stem}.tar.gz"
    path = require_directory(archive, list_name)
    lines = [line.split() for line in read_text(path).splitlines() if line.strip()]
    if unlabelled_images := [fields[0] for fields in lines if len(fields) < column_count]:
        raise UserError(
            f"{path} names no label for {format_truncated_list(unlabelled_images)}. Each line "
            "must be `image label`."
        )
    rows = [
        [path.parent / field.replace("\\", "/") for field in fields[:column_count]]
        for fields in lines
    ]
    if missing_files := [file for row in rows for file in row if not file.exists()]:
        raise UserError(
            f"{path} lists {format_truncated_list(missing_files)}, which is missing. Unpack "
            f"{archive} again."
        )
    return rows


def _register_boundary_dataset(
    name: str, load_records: Callable[[], list[Record]], protocol: dict[str, float]
) -> None:
    register_dataset(name, load_records, BOUNDARY, "afa_boundary", **protocol)


def _register_datasets() -> None:
    for split in ("train", "val", "test"):
        load_split = partial(load_bsds500, split)
        _register_boundary_dataset(f"afa_bsds500_{split}", load_split, BSDS_PROTOCOL)
    _register_boundary_dataset("afa_bsds500_rcf_test", load_bsds500_test_list, BSDS_PROTOCOL)
    for name, archive_stem in (("bsds500", "HED-BSDS"), ("pascal", "PASCAL")):
        list_name = f"BSDS500/{archive_stem}/train_pair.lst"
        load_train = partial(load_train_list, list_name, archive_stem, _CONSENSUS_READER)
        _register_boundary_dataset(f"afa_{name}_rcf_train", load_train, BSDS_PROTOCOL)
    for name, modality in (("nyud", "image"), ("nyud_hha", "hha")):
        list_name = f"NYUD/{modality}-train.lst"
        load_train = partial(load_train_list, list_name, "NYUD", _UNANIMOUS_READER)
        _register_boundary_dataset(f"afa_{name}_train", load_train, NYUD_PROTOCOL)
        load_test = partial(load_nyud_test_list, modality)
        _register_boundary_dataset(f"afa_{name}_test", load_test, NYUD_PROTOCOL)


_register_datasets()
