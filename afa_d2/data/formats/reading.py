"""Reading a manifest's sources into samples."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ...utils.errors import UserError, format_truncated_list
from ..readers.images import IMAGE_SUFFIXES
from ..sample import Sample
from .accounting import Accounting
from .base import BOX_WARNING, SourceReader
from .manifest import SPLITS, Source
from .registry import FORMATS
from .split_lists import EntryMatcher, read_entries

UNLABELED_WARNING = "{count} images have no labels, and are left out: {items}."
# With more empty images than this, the dataset is taken to be partly labeled.
_MAX_EMPTY_FRACTION = 0.75
_EMPTY_SKIPPED_WARNING = (
    "{count} images have no annotation, and are left out as unlabeled: {items}. If they show only "
    "background, add `empty_images: background` to the manifest."
)
_EMPTY_KEPT_WARNING = (
    "{count} images have no annotation, and are taken as all background: {items}. If they are "
    "unlabeled, add `empty_images: skip` to the manifest."
)
_OVERLAP_WARNING = "{count} images are in the training split and in another one: {items}. "


def read_sources(reader: SourceReader) -> tuple[dict[str, list[Sample]], list[Sample]]:
    """Return each split's samples, and the labeled ones that no split list names."""
    samples: dict[str, list[Sample]] = {split: [] for split in SPLITS}
    by_source = []
    for source_index, source in enumerate(reader.manifest.sources):
        own_samples = FORMATS[source.format].read(source, reader)
        by_source.append([replace(x, source_index=source_index) for x in own_samples])
    listed_paths = _match_split_lists(reader, by_source)
    unlisted = []
    for source, own_samples in zip(reader.manifest.sources, by_source, strict=True):
        if source.list:
            unlisted += [x for x in own_samples if x.image_path not in listed_paths[source.list]]
            own_samples = [x for x in own_samples if x.image_path in listed_paths[source.list]]
        samples[source.split] += _apply_empty_image_policy(source, own_samples, reader.accounting)

    selected_paths = {sample.image_path for each in samples.values() for sample in each}
    for sample in unlisted:
        reader.accounting.skip_sample(sample, "in no split list")
    unlisted = [x for x in unlisted if x.image_path not in selected_paths and not _is_empty(x)]
    _report_orphans(reader, [sample for each in by_source for sample in each])
    for split in SPLITS:
        samples[split] = _remove_duplicates(reader, split, samples[split])
        samples[split].sort(key=lambda sample: sample.sort_key)
    _remove_split_overlap(samples, reader.accounting)
    for split_samples in samples.values():
        _report_boxes(reader, split_samples)
    return samples, list({sample.image_path: sample for sample in unlisted}.values())


def _report_boxes(reader: SourceReader, samples: Sequence[Sample]) -> None:
    """Warn about shapes without a class, which are boxes in every format except ``vector``."""
    for sample in samples:
        source = reader.manifest.sources[sample.source_index]
        if sample.annotations is None or source.format == "vector":
            continue
        for shape in sample.annotations.shapes:
            if shape.class_name is None:
                location = f"{sample.label_path}#{shape.object_id - 1}"
                reader.accounting.add_warning(BOX_WARNING, location)


def _match_split_lists(
    reader: SourceReader, by_source: Sequence[list[Sample]]
) -> dict[str, set[str]]:
    """Return the image paths of each list. An entry without a file is an error."""
    sources = reader.manifest.sources
    if not any(source.list for source in sources):
        return {}
    all_images = EntryMatcher(file.path for file in reader.index.filter_by_suffix(IMAGE_SUFFIXES))
    listed_paths: dict[str, set[str]] = {}
    split_by_list = {source.list: source.split for source in sources if source.list}
    for list_path, split in split_by_list.items():
        file = reader.index.find_file(list_path)
        if file is None:
            raise UserError(f"{reader.manifest.path}: `list: {list_path}` is no file. Correct it.")
        reader.accounting.metadata_paths.add(file.path)
        groups = (
            x for source, x in zip(sources, by_source, strict=True) if source.list == list_path
        )
        labeled_images = EntryMatcher(sample.image_path for group in groups for sample in group)
        listed_paths[list_path] = set()
        for entry in read_entries(file):
            paths = labeled_images.find_paths(entry)
            location = f"{file.path}, line {entry.line_number}"
            if len(paths) == 1:
                listed_paths[list_path].update(paths)
            elif paths:
                message = (
                    f"{entry.text!r} may be {format_truncated_list(paths)}. Give its directory too."
                )
                reader.accounting.add_error(split, f"{location}: {message}")
            elif all_images.find_paths(entry):
                reader.accounting.skip_path(
                    f"{file.path}#{entry.line_number}", "its image has no labels"
                )
            else:
                message = f"there is no image {entry.text!r}. Add it, or remove the line."
                reader.accounting.add_error(split, f"{location}: {message}")
    return listed_paths


def _is_empty(sample: Sample) -> bool:
    return sample.annotations is not None and not sample.annotations.shapes


def _apply_empty_image_policy(
    source: Source, samples: list[Sample], accounting: Accounting
) -> list[Sample]:
    """An image with its own empty label file is background; one that lacks any may be unlabeled."""
    has_own_files = source.format in ("labelme", "vector", "yolo", "object_masks")
    empty = [
        x for x in samples if _is_empty(x) and (x.label_path == x.image_path or not has_own_files)
    ]
    if source.empty_images == "skip":
        empty = list(filter(_is_empty, samples))
    is_mostly_empty = len(empty) > _MAX_EMPTY_FRACTION * len(samples)
    if source.empty_images == "skip" or (source.empty_images == "auto" and is_mostly_empty):
        is_expected = source.split == "test" or source.empty_images == "skip"
        for sample in empty:
            accounting.skip_sample(
                sample, "no annotation", "" if is_expected else _EMPTY_SKIPPED_WARNING
            )
        skipped_paths = {sample.image_path for sample in empty}
        return [sample for sample in samples if sample.image_path not in skipped_paths]
    if source.empty_images == "auto" and (has_own_files or 2 * len(empty) > len(samples)):
        for sample in empty:
            accounting.add_warning(_EMPTY_KEPT_WARNING, sample.image_path)
    return samples


def _report_orphans(reader: SourceReader, samples: Sequence[Sample]) -> None:
    """Sources may share a label directory, so a file is an orphan only if none of them uses it."""
    used_paths = {path for sample in samples for path in (sample.label_path, *sample.extra_paths)}
    # The inner dicts are ordered sets.
    paths_by_split: dict[str, dict[str, None]] = defaultdict(dict)
    for split, path in reader.orphans:
        if path not in used_paths and path not in reader.accounting.failed_paths:
            paths_by_split[split][path] = None
    for split, paths in paths_by_split.items():
        first, *others = paths
        remainder = f" The same goes for {format_truncated_list(others)}." if others else ""
        message = f"{first} has no image of the same name. Add it, or remove the label file."
        reader.accounting.add_error(split, message + remainder, *paths)


def _remove_duplicates(reader: SourceReader, split: str, samples: Sequence[Sample]) -> list[Sample]:
    """In a user's manifest, a later source replaces an earlier one's labels for an image."""
    samples_by_path: dict[str, Sample] = {}
    for sample in samples:
        previous = samples_by_path.get(sample.image_path)
        samples_by_path[sample.image_path] = sample
        if previous is None:
            continue
        reader.accounting.skip_sample(previous, "replaced by a later source")
        is_same_source = previous.source_index == sample.source_index
        if previous.label_path == sample.label_path and not is_same_source:
            continue
        if reader.manifest.path and not is_same_source:
            reader.accounting.notes.append(
                "Where sources label the same image, the last one is used."
            )
        else:
            reader.accounting.add_error(
                split,
                f"{sample.image_path} is labeled twice, in {previous.label_path} and in "
                f"{sample.label_path}. Keep one.",
            )
    return list(samples_by_path.values())


def _remove_split_overlap(samples: dict[str, list[Sample]], accounting: Accounting) -> None:
    """A file in two splits is not trained on, unless that would leave nothing to train on."""
    for split in ("val", "test"):
        shared_paths = {x.image_path for x in samples["train"]} & {
            x.image_path for x in samples[split]
        }
        keeps_training = len(shared_paths) == len(samples["train"])
        losing_split = split if keeps_training else "train"
        outcome = f"They are removed from {losing_split}."
        for sample in samples[losing_split]:
            if sample.image_path in shared_paths:
                accounting.skip_sample(sample, "also in another split", _OVERLAP_WARNING + outcome)
        samples[losing_split] = [
            x for x in samples[losing_split] if x.image_path not in shared_paths
        ]
