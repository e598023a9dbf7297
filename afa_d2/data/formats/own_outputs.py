"""Recognizing the files that this package's commands have written inside a dataset."""

import os
from collections.abc import Iterable

from ...utils.file_io import compute_file_digest, read_output_digests
from ..readers.images import IMAGE_SUFFIXES
from .conventions import LABEL_WORDS, interpret_name
from .file_index import File, FileIndex, Parts, PathPattern
from .manifest import Source

# A file of another type cannot hold labels, so it does not matter whether it was edited.
_LABEL_SUFFIXES = {*IMAGE_SUFFIXES, ".json", ".geojson", ".txt"}


def find_own_outputs(index: FileIndex) -> dict[File, Parts]:
    """Return each unedited output with its output directory, relative to the root."""
    directories: set[Parts] = {("..",)}  # the root may be in one, as ``results/labelme`` is
    for parts in {file.directories for file in index.files}:
        directories.update(parts[:depth] for depth in range(len(parts) + 1))
    records = {}
    for parts in directories:
        directory = os.path.normpath(index.root.joinpath(*parts))
        for name, digests in read_output_digests(directory).items():
            records[os.path.join(directory, name)] = parts, digests
    return {
        file: records[file.path][0]
        for file in index.files
        if file.path in records
        and (
            file.suffix not in _LABEL_SUFFIXES
            or compute_file_digest(file.path) in records[file.path][1]
        )
    }


def is_offered_as_labels(file: File, output_directory: Parts, sources: Iterable[Source]) -> bool:
    """Return whether the user has put an output where labels are read from, or has named it.

    Args:
        file: the output.
        output_directory: from `find_own_outputs`.
        sources: of the manifest; empty during detection.
    """
    if output_directory == ("..",):
        return True
    if output_directory and interpret_name(output_directory[-1])[1] in LABEL_WORDS:
        return True
    patterns = (PathPattern(source.labels) for source in sources)
    return any(
        len(pattern.parts) >= max(len(output_directory), 1)
        and pattern.match((*file.directories, file.name)) is not None
        for pattern in patterns
    )
