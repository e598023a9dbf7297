"""Registering a dataset directory, or a manifest, as ``afa_folder_<split>``."""

import os
from collections.abc import Iterable
from functools import partial
from os import PathLike
from pathlib import Path

from ...utils.dataset_names import get_display_name
from ...utils.errors import UserError
from ...utils.file_io import OutputDirectory, find_free_name
from ..catalog import Record, get_metadata, register_dataset
from .dataset_info import DatasetInfo, scan_dataset
from .manifest import MANIFEST_NAME, SPLITS, dump_manifest

FOLDER_PREFIX = "afa_folder_"

# The datasets that need not be scanned again, with the suffixes of their names.
_suffix_by_path: dict[Path, str] = {}


def register_directory(directory: str | PathLike[str]) -> str:
    """Register ``afa_folder_<split><suffix>``, and return the suffix.

    It is empty for a process's first directory and ``@<path>`` for others, so that a name never
    changes its meaning.
    """
    path = _resolve_path(directory)
    if path not in _suffix_by_path:
        info = scan_dataset(path)
        first_path = get_metadata(f"{FOLDER_PREFIX}train").get("root", path)
        suffix = _suffix_by_path[path] = "" if first_path == path else f"@{path}"
        for split in SPLITS:
            register_dataset(
                FOLDER_PREFIX + split + suffix,
                partial(_get_split_records, info, split),
                info.label_space,
                root=path,
                dataset_info=info,
                split=split,
            )
    return _suffix_by_path[path]


def bind_dataset_names(names: Iterable[str], directory: str) -> tuple[str, ...]:
    """Register a dataset directory, and return the names with ``afa_folder_*`` referring to it.

    Args:
        names: any dataset names; others are kept.
        directory: ``DATASETS.FOLDER``, which may be empty.
    """
    suffix = register_directory(directory) if directory else ""
    display_names = map(get_display_name, names)
    return tuple(x + suffix if x.startswith(FOLDER_PREFIX) else x for x in display_names)


def invalidate_dataset_cache(directory: str | PathLike[str]) -> None:
    """Have the next use of the directory notice what has changed in it."""
    _suffix_by_path.pop(_resolve_path(directory), None)


def resolve_dataset_name(data: str | PathLike[str], split: str = "val") -> str:
    """Return the name of a registered dataset.

    Args:
        data: such a name, a dataset directory or a manifest.
        split: of the directory or the manifest.
    """
    if not os.path.exists(os.path.expanduser(data)):
        return str(data)
    invalidate_dataset_cache(data)
    return FOLDER_PREFIX + split + register_directory(data)


def get_dataset_info(name: str) -> DatasetInfo | None:
    return get_metadata(name).get("dataset_info")


def save_manifest(outputs: OutputDirectory, dataset_name: str) -> Path | None:
    """Save the manifest that a dataset was read with, and return its path.

    Args:
        outputs: a user's own manifest in it is not replaced.
        dataset_name: nothing is saved for a registered dataset.
    """
    if (info := get_dataset_info(dataset_name)) is None:
        return None
    stem, suffix = os.path.splitext(MANIFEST_NAME)

    def is_free(name: str) -> bool:
        path = _resolve_path(outputs.directory / name)
        # In the root it would replace detection, and so fix the layout as it is now.
        is_input = path in (info.manifest.path, info.manifest.root / MANIFEST_NAME)
        return not is_input and outputs.is_writable(name)

    name = find_free_name(is_free, stem, suffix=suffix)
    outputs.write(name, dump_manifest(info.manifest))
    return outputs.directory / name


def _resolve_path(directory: str | PathLike[str]) -> Path:
    return Path(os.path.realpath(os.path.expanduser(directory)))


def _get_split_records(info: DatasetInfo, split: str) -> list[Record]:
    if info.errors[split]:
        raise UserError("\n".join(info.errors[split]))
    if not info.records[split]:
        message = f"{info.manifest.root} has no labeled {split} images. Add some, in {split}/."
        raise UserError(" ".join([message, *info.warnings]))
    return info.records[split]
