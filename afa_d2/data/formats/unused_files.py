"""Deciding what becomes of the files that a manifest does not use."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...utils.errors import UserError, format_truncated_list
from ...utils.sequences import subsample_evenly
from ..readers.images import IMAGE_SUFFIXES
from ..readers.labels import decode_label_source, open_label_source
from ..readers.masks import CLASSES_KEY
from ..readers.rasters import Raster
from ..readers.samples import open_image_file
from ..sample import Sample
from .accounting import Accounting
from .base import SourceReader
from .conventions import LABEL_WORDS, locate_file
from .detection import assign_splits, propose_sources
from .file_index import File, join_path, summarize_files
from .manifest import MANIFEST_NAME, Manifest, Source, dump_manifest
from .reading import UNLABELED_WARNING
from .registry import FORMATS

# Renderings and object maps that tools export beside the labels.
_BYPRODUCT_DIRECTORY = re.compile(
    r"segmentationobject|visuali[sz]ation|preview|overlay|thumbnail|instance|(^|[^a-z])vi[sz]($|[^a-z])"
)
_BYPRODUCT_STEM = re.compile(r"_(instanceids|color|labelids|labeltrainids|viz)$")
_LABEL_SUFFIXES = {*IMAGE_SUFFIXES, ".geojson", ".gpkg", ".shp"}
_CANDIDATE_SUFFIXES = {*_LABEL_SUFFIXES, ".json", ".xml", ".txt"}
_BYPRODUCT_REASON = "a visualization or an object map"
_COMPARED_SAMPLE_COUNT = 12
_MIN_AGREEING_FRACTION = 0.75
_COMPARED_WINDOW_SIZE = 4096
# Two label maps agree if each region has a counterpart with this IoU. Smaller ones do not count.
_MIN_REGION_IOU = 0.7
_MIN_REGION_PIXELS = 30
_OTHER_LABELS_WARNING = (
    "{count} files are other labels for the same images, and are not used: {items}."
)
_UNLISTED_WARNING = "{count} labeled images are in no split list, and are left out: {items}."


def account_for_unused_files(
    reader: SourceReader, samples: Sequence[Sample], unlisted: Sequence[Sample]
) -> None:
    """Skip each unused file with a reason, or raise `UserError` if it looks like labeled data.

    Args:
        reader: has read the manifest.
        samples: those that are used.
        unlisted: labeled samples that no split list names.
    """
    accounting, manifest = reader.accounting, reader.manifest
    if unlisted and manifest.path is None and not any(accounting.errors.values()):
        raise UserError(
            f"{len(unlisted)} labeled images are in no split list: "
            f"{format_truncated_list(sample.image_path for sample in unlisted)}. Add them to one "
            f"or, to leave them out, {_describe_saving(manifest)}:\n{_format_manifest(manifest)}"
        )
    for sample in unlisted:
        accounting.add_warning(_UNLISTED_WARNING, sample.image_path)

    samples_by_image = {sample.image_path: sample for sample in [*unlisted, *samples]}
    used_images = [file for file in reader.index.files if file.path in samples_by_image]
    # The used images come first, so that two kinds of labels are not taken for an image and a mask.
    for context_files in (used_images, []):
        while _examine_next_candidate(reader, samples_by_image, context_files):
            pass

    unused_files = accounting.list_unused_files(reader.index.files, samples)
    orphans = [file for file in unused_files if _is_stray_label(file)]
    if orphans:
        excluded = replace(
            manifest, exclude=[*manifest.exclude, *_describe_paths(reader, orphans, samples)]
        )
        raise UserError(
            f"The labels in {summarize_files(orphans)} have no images. Add the images or, to leave "
            f"the labels out, {_describe_saving(manifest)}:\n{_format_manifest(excluded)}"
        )
    for file in unused_files:
        if file.suffix not in IMAGE_SUFFIXES:
            accounting.skip_path(file.path, "no image, and no segmentation labels")
        elif _is_byproduct(file):
            accounting.skip_path(file.path, _BYPRODUCT_REASON)
        else:
            is_expected = locate_file(file).split == "test"
            accounting.skip_path(file.path, "no labels", "" if is_expected else UNLABELED_WARNING)


def _examine_next_candidate(
    reader: SourceReader, samples_by_image: dict[str, Sample], context_files: Sequence[File]
) -> bool:
    """Run detection on the unused files, and return whether that has accounted for some."""
    accounting, manifest = reader.accounting, reader.manifest
    unused_files = accounting.list_unused_files(reader.index.files, samples_by_image.values())
    unused_files = [file for file in unused_files if file.suffix in _CANDIDATE_SUFFIXES]
    index = reader.index.select_files([*context_files, *unused_files])
    proposed_sources = propose_sources(index, has_class_list=True) if unused_files else []
    if not proposed_sources:
        return False
    sources = [replace(source, split=source.split or "train") for source in proposed_sources]
    configs = reader.index.filter_by_suffix([".yaml", ".yml"])
    index = index.select_files([*index.files, *configs])
    candidate = SourceReader(
        Manifest(manifest.root, sources), index, Accounting(), reader.class_list
    )
    candidate_samples = _read_candidate(candidate)
    label_paths = {path for x in candidate_samples for path in (x.label_path, *x.extra_paths)}
    label_paths |= candidate.accounting.failed_paths
    label_files = [file for file in unused_files if file.path in label_paths]
    label_files = label_files or _list_source_files(candidate, unused_files)
    if not label_files:
        return False

    new_paths = {sample.image_path for sample in candidate_samples} - samples_by_image.keys()
    has_no_classes = sources[0].format == "vector" and not sources[0].class_property
    warning = ""
    if has_no_classes and index.find_file(sources[0].labels):
        reason = "one layer without classes, beside other labels"
    elif all(_is_byproduct(x) and not (new_paths and locate_file(x).role) for x in label_files):
        reason = _BYPRODUCT_REASON
    elif new_paths or not candidate_samples:
        files = [*label_files, *(file for file in unused_files if file.path in new_paths)]
        raise _build_unused_data_error(reader, sources, files, samples_by_image.values())
    elif manifest.path:
        reason, warning = "other labels than the manifest's", _OTHER_LABELS_WARNING
    elif reason := _compare_labels(candidate_samples, samples_by_image):
        accounting.notes.append(f"{summarize_files(label_files)} are not read: {reason}.")
    else:
        raise _build_ambiguity_error(
            reader, proposed_sources, label_files, samples_by_image.values()
        )
    for file in label_files:
        accounting.skip_path(file.path, reason, warning)
    return True


def _compare_labels(candidates: Sequence[Sample], samples_by_image: Mapping[str, Sample]) -> str:
    """Return why other labels for the used images are redundant, or an empty string."""
    compared = subsample_evenly(candidates, _COMPARED_SAMPLE_COUNT)
    if all(map(_is_predicted_mask, compared)):
        return "predictions of afa-d2"
    count = sum(_have_same_regions(x, samples_by_image[x.image_path]) for x in compared)
    if count <= _MIN_AGREEING_FRACTION * len(compared):
        return ""
    return f"the same regions as the labels, in {count} of {len(compared)} compared images"


def _read_candidate(reader: SourceReader) -> list[Sample]:
    """Return the samples that have labels. A source that cannot be read has none."""
    samples: list[Sample] = []
    for source in reader.manifest.sources:
        try:
            samples += FORMATS[source.format].read(source, reader)
        except UserError:
            continue
    return [x for x in samples if x.annotations is None or x.annotations.shapes]


def _list_source_files(reader: SourceReader, unused_files: Collection[File]) -> list[File]:
    files = set()
    for source in reader.manifest.sources:
        is_image = source.format.endswith("masks")
        suffixes = IMAGE_SUFFIXES if is_image else _CANDIDATE_SUFFIXES - IMAGE_SUFFIXES
        files |= {file for _, file in reader.index.list_matches(source.labels, suffixes)}
    return [file for file in unused_files if file in files]


def _is_byproduct(file: File) -> bool:
    is_in_directory = any(
        _BYPRODUCT_DIRECTORY.search(name.lower()) for name in file.directories[-2:]
    )
    return file.suffix in IMAGE_SUFFIXES and (
        is_in_directory or bool(_BYPRODUCT_STEM.search(file.stem.lower()))
    )


def _is_stray_label(file: File) -> bool:
    is_in_label_directory = locate_file(file).role in LABEL_WORDS
    return is_in_label_directory and file.suffix in _LABEL_SUFFIXES and not _is_byproduct(file)


def _is_predicted_mask(sample: Sample) -> bool:
    try:
        file = None if sample.annotations else open_label_source(sample.build_record())
    except UserError:
        return False
    return file is not None and CLASSES_KEY in (
        file.tags if isinstance(file, Raster) else file.info
    )


def _have_same_regions(first: Sample, second: Sample) -> bool:
    """Compare two label maps as partitions of the image, whatever their values are."""
    try:
        first_map, second_map = _read_value_indices(first), _read_value_indices(second)
    except UserError:
        return False
    shape = int(first_map.max()) + 1, int(second_map.max()) + 1
    if first_map.shape != second_map.shape or max(shape) > 2048:
        return False
    pair_indices = first_map.astype(np.int64) * shape[1] + second_map
    overlaps = np.bincount(pair_indices.ravel(), minlength=shape[0] * shape[1]).reshape(shape)
    first_areas, second_areas = overlaps.sum(1), overlaps.sum(0)
    ious = overlaps / np.maximum(first_areas[:, None] + second_areas - overlaps, 1)
    best_ious = [
        *ious.max(1)[first_areas >= _MIN_REGION_PIXELS],
        *ious.max(0)[second_areas >= _MIN_REGION_PIXELS],
    ]
    return min(best_ious, default=1) >= _MIN_REGION_IOU


def _read_value_indices(sample: Sample) -> np.ndarray:
    record = sample.build_record()
    image = open_image_file(record)
    size = image.size if isinstance(image, Raster) else image.size[::-1]
    window = (0, min(size[0], _COMPARED_WINDOW_SIZE), 0, min(size[1], _COMPARED_WINDOW_SIZE))
    raw_mask = decode_label_source(record | {"image_size": size}, open_label_source(record), window)
    if raw_mask.pixels[0].form == "jpeg":
        is_bright = np.array([(pixel.value or 0) >= 128 for pixel in raw_mask.pixels], np.uint8)
        return raw_mask.apply_lookup_table(is_bright)[: window[1], : window[3]]
    return raw_mask.compute_value_indices()[: window[1], : window[3]]


def _build_unused_data_error(
    reader: SourceReader,
    sources: Sequence[Source],
    files: Sequence[File],
    samples: Collection[Sample],
) -> UserError:
    manifest = reader.manifest
    including = replace(manifest, sources=[*manifest.sources, *sources])
    excluding = replace(
        manifest, exclude=[*manifest.exclude, *_describe_paths(reader, files, samples)]
    )
    return UserError(
        f"{summarize_files(files)} look like labeled data, but are in no split that is read. To "
        f"use them, {_describe_saving(manifest)}:\n{_format_manifest(including)}\n"
        f"To leave them out, save this instead:\n{_format_manifest(excluding)}"
    )


def _build_ambiguity_error(
    reader: SourceReader,
    sources: Sequence[Source],
    files: Sequence[File],
    samples: Collection[Sample],
) -> UserError:
    manifest = reader.manifest
    label_paths = {path for sample in samples for path in (sample.label_path, *sample.extra_paths)}
    label_paths -= {sample.image_path for sample in samples}
    label_files = [file for file in reader.index.files if file.path in label_paths]
    first = replace(manifest, exclude=_describe_paths(reader, files, samples))
    other_samples = [Sample(x.image_path, "", "") for x in samples]
    other_samples += [Sample(file.path, "", "") for file in files]
    second = replace(
        manifest,
        sources=assign_splits(reader.index, sources),
        exclude=_describe_paths(reader, label_files, other_samples),
    )
    return UserError(
        "There are two different sets of labels for the same images: "
        f"{summarize_files(label_files)} and {summarize_files(files)}. To use the first, "
        f"{_describe_saving(manifest)}:\n{_format_manifest(first)}\nTo use the second, save this "
        f"instead:\n{_format_manifest(second)}"
    )


def _describe_paths(
    reader: SourceReader, files: Sequence[File], samples: Collection[Sample]
) -> list[str]:
    """Return few patterns that cover the files, and nothing that the samples use."""
    used_paths = {
        x for sample in samples for x in (sample.image_path, sample.label_path, *sample.extra_paths)
    }
    used_paths |= reader.accounting.metadata_paths
    used_names = defaultdict(list)
    occupied_directories: set[tuple[str, ...]] = set()
    for file in reader.index.files:
        if file.path in used_paths:
            used_names[file.directories].append(file.name.lower())
            occupied_directories.update(
                file.directories[:n] for n in range(len(file.directories) + 1)
            )
    names_by_directory = defaultdict(list)
    for file in files:
        names_by_directory[file.directories].append(file.name)
    patterns: dict[str, None] = {}
    for directories, names in names_by_directory.items():
        prefixes = (directories[:depth] for depth in range(1, len(directories) + 1))
        ending = os.path.commonprefix([name[::-1] for name in names])[::-1]  # noqa: RUF071
        if free_directory := next((x for x in prefixes if x not in occupied_directories), None):
            patterns[join_path(free_directory)] = None
        elif len(names) > 1 and not any(
            x.endswith(ending.lower()) for x in used_names[directories]
        ):
            patterns[join_path((*directories, f"*{ending}"))] = None
        else:
            patterns |= dict.fromkeys(join_path((*directories, name)) for name in names)
    return list(patterns)


def _describe_saving(manifest: Manifest) -> str:
    return f"save this as {manifest.path or manifest.root / MANIFEST_NAME}"


def _format_manifest(manifest: Manifest) -> str:
    is_in_root = manifest.path is None or manifest.path.parent == manifest.root
    return "\n".join(f"    {line}" for line in dump_manifest(manifest, not is_in_root).splitlines())
