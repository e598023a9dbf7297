"""Proposing a manifest for a directory that has none."""

import re
from collections.abc import Sequence
from dataclasses import replace

from ...utils.errors import UserError
from ...utils.sequences import subsample_evenly
from ..readers.images import IMAGE_SUFFIXES, open_file
from ..readers.masks import decode_raw_mask
from ..readers.volumes import VOLUME_SUFFIXES
from .class_list import VOC_CLASSES, find_class_list
from .conventions import select_main_sources
from .file_index import FileIndex, summarize_files
from .manifest import MANIFEST_NAME, Manifest, Source
from .registry import FORMATS
from .split_lists import apply_split_lists

_VOC_STEM = re.compile(r"20(0[7-9]|1[0-2])_\d{6}")


class NoLabels(UserError):
    """A directory has at most images, as opposed to labels with a fault."""


def propose_manifest(index: FileIndex) -> Manifest:
    """Return the most plausible reading. Whatever it leaves out is examined after it is read."""
    class_list_file = find_class_list(index)
    sources = propose_sources(index, has_class_list=class_list_file is not None)
    if not sources:
        raise _build_rejection(index)
    is_stated = bool(sources[0].names)  # by YOLO's data.yaml
    sources = assign_splits(index, sources if is_stated else select_main_sources(sources))
    if class_list_file:
        return Manifest(index.root, sources, class_list_file.relative_path)
    return Manifest(index.root, sources, VOC_CLASSES if _is_pascal_voc(index, sources) else None)


def propose_sources(index: FileIndex, has_class_list: bool) -> list[Source]:
    """Return the proposal of the first format that has one.

    Args:
        index: the files to consider.
        has_class_list: without one, annotations take precedence over masks of several classes.
    """
    fallback: list[Source] = []
    for dataset_format in FORMATS.values():
        sources = dataset_format.propose(index)
        lacks_names = sources and sources[0].format == "masks" and not has_class_list
        if lacks_names and (fallback or _has_several_classes(index, sources[0])):
            fallback = fallback or sources
        elif sources:
            return sources
    return fallback


def assign_splits(index: FileIndex, sources: Sequence[Source]) -> list[Source]:
    """Apply the split lists, and train on the sources that have no split."""
    return [replace(x, split=x.split or "train") for x in apply_split_lists(index, sources)]


def _has_several_classes(index: FileIndex, source: Source) -> bool:
    files = [file for _, file in index.list_matches(source.labels, IMAGE_SUFFIXES)]
    ending = source.label_suffix
    files = [x for x in files if x.stem.lower().endswith(ending) or x.name.lower().endswith(ending)]
    values = set()
    for file in subsample_evenly(files, 8):
        try:
            raw_mask = decode_raw_mask(open_file(file.path), file.path, (0, 2048, 0, 2048))
        except UserError:  # which the scan reports
            continue
        if len(raw_mask.pixels) < 32:  # otherwise it has antialiased edges
            values |= {
                pixel.color or pixel.value for pixel in raw_mask.pixels if pixel.value != 255
            }
    return len(values) > 2


def _is_pascal_voc(index: FileIndex, sources: Sequence[Source]) -> bool:
    """The release has no class list."""
    files = index.list_matches(sources[0].labels, [".png"])
    is_voc_directory = "segmentationclass" in sources[0].labels.lower()
    return is_voc_directory and all(_VOC_STEM.fullmatch(file.stem) for _, file in files)


def _build_rejection(index: FileIndex) -> UserError:
    for dataset_format in FORMATS.values():
        if explanation := dataset_format.explain_rejection(index):
            return UserError(explanation)
    if volumes := index.filter_by_suffix(VOLUME_SUFFIXES):
        return UserError(
            f"{index.root} holds volumes, in {summarize_files(volumes)}, and a dataset directory "
            "is read as 2D images. Save each volume and its labels as multi-page TIFFs."
        )
    return NoLabels(
        f"Found no images with labels in {index.root}. It holds {summarize_files(index.files, 8)}. "
        "These formats are understood: masks with the names of their images, COCO, YOLO, labelme, "
        f"CVAT, VIA, Supervisely, GeoJSON, GeoPackage and shapefiles. To declare a layout, save "
        f"`splits: {{train: {{format: masks, images: DIRECTORY, labels: DIRECTORY}}}}` as "
        f"{index.root / MANIFEST_NAME}."
    )
