"""A dataset directory's classes, records and statistics, from one scan of its samples."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from ...utils.errors import UserError, format_truncated_list
from ...utils.file_io import compute_digest
from ..band_ranges import find_type_mismatch, summarize_bands
from ..catalog import Record
from ..label_space import (
    BACKGROUND_NAMES,
    BLACK,
    IGNORE_NAMES,
    UNCOVERED,
    UNKNOWN,
    LabelSpace,
    Pixel,
    build_label_space,
)
from ..mask_encoding import (
    MaskStatistics,
    describe_encodings,
    detect_encodings,
    record_usual_pixels,
    sum_counts,
)
from ..prediction_marker import describe_predicted_labels
from ..readers.images import Ranges
from ..sample import Sample
from ..scan import SampleScan, build_count_table, scan_records
from .class_list import MAX_CLASSES
from .loading import LoadedDataset, load_dataset
from .manifest import MANIFEST_NAME, SPLITS, Manifest, dump_manifest
from .scribbles import apply_scribble_policy

_MIN_INSTANCE_ID_COUNT = 32


@dataclass
class DatasetInfo:
    """
    Attributes:
        records, errors: by split.
        counts: by split, as `check_datasets` returns them.
        skipped: the reason for each file, annotation or split entry that is not used.
        description: how the data is read, in sentences.
    """

    manifest: Manifest
    label_space: LabelSpace
    skipped: dict[str, str]
    ranges: Ranges = ()
    records: dict[str, list[Record]] = field(default_factory=dict)
    errors: dict[str, list[str]] = field(default_factory=dict)
    counts: dict[str, np.ndarray] = field(default_factory=dict)
    description: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def scan_dataset(path: Path) -> DatasetInfo:
    """Read a dataset directory or a manifest, and all its files. Every rank must call this."""
    dataset = load_dataset(path)
    scans = {
        split: scan_records(list(map(_build_scan_record, samples)), f"Reading {split}")
        for split, samples in dataset.samples.items()
    }
    apply_scribble_policy(dataset, scans)
    masks = [x.mask for x in scans["train"] + scans["val"] or scans["test"] if x.mask]
    label_space = _select_label_space(dataset, masks)
    info = DatasetInfo(dataset.manifest, label_space, dataset.accounting.skipped)
    for split in SPLITS:
        pairs = zip(dataset.samples[split], scans[split], strict=True)
        info.records[split] = [_build_record(sample, scan, label_space) for sample, scan in pairs]
        info.errors[split] = dataset.accounting.errors[split] + [
            x for scan in scans[split] for x in scan.errors
        ]
        _count_pixels(info, split, scans[split], has_class_list=dataset.class_list is not None)
    info.description = _describe_dataset(dataset, label_space, masks)
    info.warnings = dataset.accounting.format_warnings() + _check_class_list(
        dataset, label_space, masks
    )
    _add_band_ranges(info, scans)
    for split in SPLITS:
        if warning := describe_predicted_labels(info.records[split], split):
            info.warnings.append(warning)
    return info


def _build_scan_record(sample: Sample) -> Record:
    """Add what the manifest, and not a file, decides about the labels, for the cache's key."""
    shapes = sample.annotations.shapes if sample.annotations else ()
    is_sparse = sample.annotations and sample.annotations.ignores_uncovered
    settings = [sample.instance_class, is_sparse, *((x.class_name, x.object_id) for x in shapes)]
    return sample.build_record() | {"label_settings": compute_digest(settings)}


def _build_record(sample: Sample, scan: SampleScan, label_space: LabelSpace) -> Record:
    record = _build_scan_record(sample) | {"label_space": label_space}
    if scan.size:
        record |= {"height": scan.size[0], "width": scan.size[1]}
    if sample.is_prediction or scan.is_prediction:
        record["is_prediction"] = True
    if sample.annotations:
        record["image_size"] = scan.file_size and tuple(scan.file_size)
    return record


def _select_label_space(dataset: LoadedDataset, masks: Sequence[MaskStatistics]) -> LabelSpace:
    samples = [sample for each in dataset.samples.values() for sample in each]
    class_list = dataset.class_list
    if samples and all(sample.annotations or sample.instance_class for sample in samples):
        drawn_names = {pixel.name for mask in masks for pixel in mask.counts}
        return _select_named_classes(class_list, dataset.stated_names, drawn_names)
    if class_list and len(class_list) == 1:
        if class_list.values or class_list.has_color_masks:
            raise UserError(
                f"{dataset.class_list_name} names 1 class. Add a line for the background."
            )
        class_list = build_label_space(["background", *class_list.names])
    label_space = detect_encodings(
        masks, class_list or build_label_space(["background", "foreground"])
    )
    return record_usual_pixels(masks, label_space)


def _select_named_classes(
    class_list: LabelSpace | None, stated_names: Sequence[str], drawn_names: set[str | None]
) -> LabelSpace:
    """The class list's, or else the files' own, after a background if any pixel is uncovered."""
    names = list(stated_names) or sorted(filter(None, drawn_names), key=lambda x: (x.casefold(), x))
    names = [name for name in names if name.lower() not in IGNORE_NAMES]
    backgrounds = [name for name in names if name.casefold() in BACKGROUND_NAMES]
    if backgrounds and not stated_names:
        names = [backgrounds[0], *(name for name in names if name not in backgrounds)]
    label_space = class_list or build_label_space(names)
    if UNCOVERED in drawn_names and label_space.name_to_label[UNCOVERED] == UNKNOWN:
        colors = (BLACK, *label_space.colors) if label_space.has_color_masks else None
        label_space = build_label_space(["background", *label_space.names])
        label_space = replace(label_space, colors=colors or label_space.colors)
    if len(label_space) > MAX_CLASSES:
        raise UserError(
            f"The labels have {len(label_space)} names; the limit is {MAX_CLASSES} classes."
        )
    return replace(label_space, values=(), more_values=(), rules=(("", "values"),))


def _count_pixels(
    info: DatasetInfo, split: str, scans: Sequence[SampleScan], has_class_list: bool
) -> None:
    label_space = info.label_space
    pixels = {pixel for scan in scans if scan.mask for pixel in scan.mask.counts}
    labels = {pixel: min(label_space.decode_pixel(pixel), len(label_space)) for pixel in pixels}
    known_labels = {pixel: label for pixel, label in labels.items() if label != UNKNOWN}
    info.counts[split] = build_count_table(scans, known_labels, len(label_space))
    # The same files under another reading are other data.
    info.counts[split][:, -1] ^= zlib.crc32(repr(sorted(labels.items(), key=repr)).encode())

    unknown_counts: dict[str, Counter[Pixel]] = defaultdict(Counter)
    unknown_paths: dict[str, dict[str, None]] = defaultdict(dict)
    for record, scan in zip(info.records[split], scans, strict=True):
        for pixel, count in scan.mask.counts.items() if scan.mask else ():
            if pixel not in known_labels:
                kind = _get_value_kind(pixel, label_space)
                unknown_counts[kind][pixel] += count
                unknown_paths[kind][record["sem_seg_file_name"]] = None
    for kind, counts in unknown_counts.items():
        first, *others = unknown_paths[kind]
        source = f"{first}, like {len(others)} more masks," if others else first
        info.errors[split].append(_describe_unknown(info, kind, counts, source, has_class_list))


def _get_value_kind(pixel: Pixel, label_space: LabelSpace) -> str:
    """Unknown values of one kind share an error message."""
    if pixel.value is None and pixel.color:
        return "colors"
    return pixel.form if pixel.form in ("named", "jpeg") else label_space.get_encoding(pixel.form)


def _describe_unknown(
    info: DatasetInfo, kind: str, counts: Counter[Pixel], source: str, has_class_list: bool
) -> str:
    manifest = info.manifest
    may_be_ids = len(info.label_space) == 2 and kind in ("values", "colors") and len(counts) > 1
    is_wide = any(pixel.color is None for pixel in counts)
    if may_be_ids and (len(counts) >= _MIN_INSTANCE_ID_COUNT or (is_wide and len(counts) > 4)):
        sources = [
            replace(x, format="instance_masks") if x.format == "masks" else x
            for x in manifest.sources
        ]
        text = dump_manifest(replace(manifest, sources=sources), includes_root=bool(manifest.path))
        return (
            f"{source} holds {len(counts)} values that are no classes, and look like instance ids. "
            "If they are classes, list them in classes.txt. If each is an object, save this as "
            f"{manifest.path or manifest.root / MANIFEST_NAME}:\n"
            + "\n".join(f"    {line}" for line in text.splitlines())
        )
    message = info.label_space.describe_unknown(counts, source)
    if kind == "colors" and any(pixel.form == "palette" for pixel in counts):
        message += (
            " Their palettes differ from each other or from the list, so indices are no labels."
        )
    if not has_class_list and kind != "named":
        message += " There is no classes.txt, which only black-and-white masks can do without."
    if may_be_ids:
        message += " If each value is an object, set `format: instance_masks` in a manifest."
    return message


def _describe_dataset(
    dataset: LoadedDataset, label_space: LabelSpace, masks: Sequence[MaskStatistics]
) -> list[str]:
    manifest = dataset.manifest
    layouts = dict.fromkeys(
        f"{x.format} in {x.labels}" + f" for {x.images}" * (x.images not in ("", x.labels))
        for x in manifest.sources
    )
    origin = f"from {manifest.path}" if manifest.path else "detected"
    image_counts = [
        f"{len(samples)} {split}" for split, samples in dataset.samples.items() if samples
    ]
    lines = [
        f"Layout, {origin}: {format_truncated_list(layouts, 6)}.",
        *dict.fromkeys(dataset.accounting.notes),
        f"Images: {', '.join(image_counts) or 'none'}.",
        f"Classes, from {dataset.class_list_name or 'the labels'}: "
        f"{format_truncated_list(label_space.names, 30)}.",
    ]
    if sum_counts(masks):
        lines += describe_encodings(masks, label_space)
    if reason_counts := Counter(dataset.accounting.skipped.values()):
        lines.append(
            f"Skipped: {', '.join(f'{n} ({reason})' for reason, n in reason_counts.items())}."
        )
    return lines


def _check_class_list(
    dataset: LoadedDataset, label_space: LabelSpace, masks: Sequence[MaskStatistics]
) -> list[str]:
    """A title above unnumbered names is read as a class, and shifts all the others."""
    values = {pixel.value for pixel in sum_counts(masks)}
    is_positional = (
        dataset.class_list and not label_space.values and label_space.get_encoding("") == "values"
    )
    if not (is_positional and values) or label_space.names[0].casefold() in BACKGROUND_NAMES:
        return []
    unused_ignores = set(label_space.ignored_values) - values - {label_space.ignore}
    if label_space.names[1].casefold() in BACKGROUND_NAMES and len(label_space) > 2:
        evidence = f"the second is {label_space.names[1]!r}"
    elif unused_ignores and len(label_space) - 1 in values:
        evidence = f"no pixel has the value {min(unused_ignores)} of its `ignore` line"
    else:
        return []
    return [
        f"The first line of {dataset.class_list_name}, {label_space.names[0]!r}, may be a title, "
        f"since {evidence}. It is read as the class of the value 0: remove it, or number the lines."
    ]


def _add_band_ranges(info: DatasetInfo, scans: dict[str, list[SampleScan]]) -> None:
    split = next((split for split in SPLITS if scans[split]), "train")
    bands = summarize_bands(info.records[split], scans[split])
    info.ranges = bands.ranges
    info.warnings += bands.warnings
    for split in SPLITS:
        if mismatch := find_type_mismatch(info.records[split], scans[split], bands.image_type):
            info.errors[split].append(mismatch)
        for record in info.records[split] if bands.ranges else ():
            record["ranges"] = bands.ranges
    if bands.ranges:
        spans = format_truncated_list((f"{low:g} to {high:g}" for low, high in bands.ranges), 8)
        info.description.append(f"Bands: {bands.image_type}, whose ranges are {spans}.")
    if count := sum(scan.has_transparency for each in scans.values() for scan in each):
        info.description.append(f"{count} images have transparency, which the model does not see.")
