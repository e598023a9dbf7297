"""From a dataset's path to its samples: detect or read the manifest, read it, and account."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ...utils.errors import UserError
from ..file_matching import fold_name
from ..label_space import LabelSpace
from ..sample import Sample
from .accounting import Accounting
from .base import SourceReader
from .class_list import find_class_list, parse_manifest_classes, read_class_list
from .detection import NoLabels, propose_manifest
from .file_index import File, FileIndex, Listing, Parts, list_files
from .manifest import MANIFEST_NAME, SPLITS, Manifest, read_manifest
from .own_outputs import find_own_outputs, is_offered_as_labels
from .reading import read_sources
from .splits import divide_sample, hold_out_validation
from .unused_files import account_for_unused_files

_MANIFEST_NAMES = (MANIFEST_NAME, "afa_dataset.yml")
_UNREADABLE_WARNING = "{items} cannot be read, and are left out."


class LoadedDataset(NamedTuple):
    """
    Attributes:
        samples: by split.
        class_list: that of the manifest or of the root, if any.
        class_list_name: where it is from.
        stated_names: the class names that the label files list.
    """

    manifest: Manifest
    samples: dict[str, list[Sample]]
    accounting: Accounting
    class_list: LabelSpace | None
    class_list_name: str
    stated_names: Sequence[str]


def load_dataset(path: Path) -> LoadedDataset:
    """Read a dataset directory, or a manifest. No image is decoded, but for a few samples.

    Raises:
        UserError: if the layout is unknown or ambiguous. Faults of single files are recorded.
    """
    manifest = _find_manifest(path)
    listing = _list_dataset_files(manifest) if manifest else list_files(path)
    full_index = FileIndex(manifest.root if manifest else path, listing.files)
    own_outputs = find_own_outputs(full_index)
    if manifest is None:
        manifest, own_outputs_are_labels = _detect_manifest(full_index, own_outputs)
    else:
        own_outputs_are_labels = False
    passed_over = {
        file
        for file, directory in own_outputs.items()
        if not own_outputs_are_labels
        and not is_offered_as_labels(file, directory, manifest.sources)
    }
    index = full_index.select_files(file for file in listing.files if file not in passed_over)

    accounting = Accounting()
    for file in passed_over:
        accounting.skip_path(file.path, "an output of afa-d2")
    for excluded_path in listing.excluded_paths:
        accounting.skip_path(excluded_path, "excluded by the manifest")
    for unreadable_path in listing.unreadable_paths:
        accounting.skip_path(unreadable_path, "unreadable", _UNREADABLE_WARNING)
    if manifest.path:
        accounting.metadata_paths.add(str(manifest.path))
    class_list, class_list_name = _load_class_list(manifest, index, accounting)
    reader = SourceReader(manifest, index, accounting, class_list)
    samples, unlisted = read_sources(reader)
    account_for_unused_files(reader, [x for each in samples.values() for x in each], unlisted)

    prediction_paths = {file.path for file in own_outputs}
    for split in SPLITS:
        samples[split] = _divide_samples(samples[split], split, accounting)
    if not (samples["val"] or accounting.errors["val"]) and len(samples["train"]) > 1:
        total_count = len(samples["train"])
        samples["train"], samples["val"] = hold_out_validation(samples["train"])
        accounting.notes.append(
            f"There is no validation split, so {len(samples['val'])} of the {total_count} images "
            "are held out for it, always the same ones."
        )
    for split in SPLITS:  # after the hold-out, which stored runs made without knowing these
        samples[split] = [
            replace(x, is_prediction=True) if x.label_path in prediction_paths else x
            for x in samples[split]
        ]
    accounting.finalize(listing.files, [x for each in samples.values() for x in each])
    return LoadedDataset(
        manifest, samples, accounting, class_list, class_list_name, list(reader.stated_names)
    )


def _find_manifest(path: Path) -> Manifest | None:
    if path.is_file():
        return read_manifest(path)
    if not path.is_dir():
        raise UserError(f"There is no directory or manifest {path}. Check DATASETS.FOLDER.")
    paths = [x for x in sorted(path.iterdir()) if fold_name(x.name) in _MANIFEST_NAMES]
    if len(paths) > 1:
        raise UserError(f"{paths[0]} and {paths[1]} are both manifests. Keep one.")
    return read_manifest(paths[0]) if paths else None


def _list_dataset_files(manifest: Manifest) -> Listing:
    """List the root, and each path outside it that the manifest names."""
    paths = [
        x
        for source in manifest.sources
        for x in (source.images, source.labels, source.list, source.names)
    ]
    paths += [manifest.classes] if isinstance(manifest.classes, str) else []
    outside_paths = {
        os.path.dirname(x.partition("*")[0]) if "*" in x else x for x in paths if x.startswith("..")
    }
    starts = [".", *(x for x in sorted(outside_paths) if (manifest.root / x).exists())]
    listing = list_files(manifest.root, starts, manifest.exclude)
    return listing._replace(files=list({file.path: file for file in listing.files}.values()))


def _detect_manifest(index: FileIndex, own_outputs: dict[File, Parts]) -> tuple[Manifest, bool]:
    """Also return whether it needs this package's outputs, since there are no other labels."""
    outputs = {
        file for file, parts in own_outputs.items() if not is_offered_as_labels(file, parts, ())
    }
    try:
        return propose_manifest(
            index.select_files(x for x in index.files if x not in outputs)
        ), False
    except NoLabels:
        if not outputs:
            raise
    return propose_manifest(index), True


def _load_class_list(
    manifest: Manifest, index: FileIndex, accounting: Accounting
) -> tuple[LabelSpace | None, str]:
    if manifest.classes and not isinstance(manifest.classes, str):
        source = manifest.path or Path("PASCAL VOC")
        return parse_manifest_classes(manifest.classes, source), source.name
    file = index.find_file(str(manifest.classes)) if manifest.classes else find_class_list(index)
    if manifest.classes and file is None:
        raise UserError(
            f"{manifest.path}: `classes: {manifest.classes}` is no file. Give a class list's path, "
            "or names as in `classes: [background, leaf]`."
        )
    if file is None:
        return None, ""
    accounting.metadata_paths.update(
        x.path for x in [file, *index.find_shallowest(file.name.lower())]
    )
    class_list = read_class_list(Path(file.path), min_class_count=1)
    accounting.notes += class_list.notes
    return class_list.label_space, file.name


def _divide_samples(samples: Sequence[Sample], split: str, accounting: Accounting) -> list[Sample]:
    parts: list[Sample] = []
    for sample in samples:
        try:
            parts += divide_sample(sample)
        except UserError as error:
            accounting.add_error(split, str(error), sample.image_path, sample.label_path)
    return parts
