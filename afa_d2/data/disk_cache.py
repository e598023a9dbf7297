"""An on-disk cache of dataset scans, invalidated when any file of the dataset changes."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from iopath.common.file_io import g_pathmgr, get_cache_dir

from .. import __version__
from ..utils.distributed import comm, run_on_main_process
from ..utils.file_io import OutputDirectory, compute_digest
from .catalog import Record

logger = logging.getLogger(__name__)


def get_cache_directory() -> Path:
    """Return this package's subdirectory of iopath's cache, which ``$FVCORE_CACHE`` relocates."""
    g_pathmgr.set_logging(False)  # iopath 0.1.9's telemetry stub logs a traceback
    return Path(get_cache_dir()) / "afa_d2"


def load_or_compute_array(
    name: str, records: Sequence[Record], compute_array: Callable[[], np.ndarray]
) -> np.ndarray:
    """Return the cached array, or compute and cache it. Every rank must call this.

    Args:
        name: identifies the computation and its parameters.
        records: the inputs, whose digest completes the cache key.
        compute_array: called on all ranks after a cache miss.
    """
    file_name = run_on_main_process(lambda: f"{name}-{compute_records_digest(records)}.npy")
    array = run_on_main_process(lambda: _load_array(file_name))
    if array is None:
        array = compute_array()
        if comm.is_main_process():
            _save_array(file_name, array)
    return array


def compute_records_digest(records: Sequence[Record]) -> str:
    """Hash the version, the label spaces, and each file's path, size and timestamps."""
    return compute_digest(_iterate_digest_inputs(records))


def _load_array(file_name: str) -> np.ndarray | None:
    directory = get_cache_directory()
    is_intact = OutputDirectory(directory, "cache").get_sources(file_name)
    return np.load(directory / file_name) if is_intact else None


def _save_array(file_name: str, array: np.ndarray) -> None:
    try:
        cache = OutputDirectory(get_cache_directory(), "cache", overwrite=True)
        with cache.stage_file(file_name) as path:
            np.save(path, array)
    except OSError as error:
        logger.warning("Cannot write the cache; set FVCORE_CACHE to relocate it. %s", error)


def _iterate_digest_inputs(records: Sequence[Record]) -> Iterator[object]:
    yield __version__
    yield from dict.fromkeys(record.get("label_space") for record in records)
    for record in records:
        if "label_settings" in record:
            yield record["label_settings"]
        for path in _iterate_file_names(record):
            signature = None
            if os.path.exists(path):
                stat = os.stat(path)
                signature = (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            yield os.path.abspath(path), signature


def _iterate_file_names(fields: dict[str, Any]) -> Iterator[str]:
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from _iterate_file_names(value)
        elif str(key).endswith("file_name"):
            yield value
        elif key == "extra_file_names":
            yield from value
