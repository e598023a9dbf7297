"""The base class of dataset formats, and the steps that they share."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ...utils.errors import UserError, format_truncated_list
from ..file_matching import Pairing, fold_name, infer_affixes
from ..label_space import LabelSpace
from ..readers.geometry import InvalidAnnotation
from ..readers.images import IMAGE_SUFFIXES
from ..readers.rasterization import Shape
from ..sample import Sample
from .accounting import Accounting
from .conventions import (
    IMAGE_WORDS,
    get_split_key,
    locate_file,
    strip_image_suffix,
)
from .file_index import File, FileIndex, Parts, PathPattern
from .manifest import Manifest, Source

BOX_WARNING = "{count} objects have a box but no outline; their boxes are ignored: {items}."
UNSUPPORTED_WARNING = "{count} annotations enclose no area, and are skipped: {items}."
# What a field of the wrong type or shape raises when it is used.
_STRUCTURE_ERRORS = (AttributeError, IndexError, KeyError, OverflowError, TypeError, ValueError)


class SkippedAnnotation(Exception):
    """A valid annotation that is not drawn."""

    def __init__(self, reason: str, warning: str = "") -> None:
        self.reason = reason
        self.warning = warning


class DatasetFormat:
    """A way of storing labels. Subclasses are listed in `registry.FORMATS`."""

    name: str

    def propose(self, index: FileIndex) -> list[Source]:
        """Return a source for each group of files that appears to have this format."""
        return []

    def read(self, source: Source, reader: "SourceReader") -> Iterable[Sample]:
        """Yield the samples of a source. Faults of single files go to ``reader.accounting``."""
        raise NotImplementedError

    def explain_rejection(self, index: FileIndex) -> str:
        """If no format has a proposal, say why files that resemble this one's were not taken."""
        return ""


@dataclass
class SourceReader:
    """What a format needs to read the sources of one manifest.

    Attributes:
        class_list: the manifest's classes, if it has any.
        stated_names: the class names that the label files list, in order.
        orphans: the split and the path of each label file for which a source has no image.
        decisions: by format name, what it has decided for all of its sources.
    """

    manifest: Manifest
    index: FileIndex
    accounting: Accounting
    class_list: LabelSpace | None
    stated_names: dict[str, None] = field(default_factory=dict)
    orphans: list[tuple[str, str]] = field(default_factory=list)
    decisions: dict[str, Any] = field(default_factory=dict)

    def list_label_files(
        self, source: Source, suffixes: Collection[str]
    ) -> list[tuple[Parts, File]]:
        files = self._list_files(source.labels, suffixes)
        if not files:
            raise self._build_empty_path_error(source, "labels", suffixes)
        return files

    def list_images(self, source: Source) -> list[tuple[Parts, File]]:
        files = self._list_files(source.images or source.labels, IMAGE_SUFFIXES)
        if source.images and not files:
            raise self._build_empty_path_error(source, "images", IMAGE_SUFFIXES)
        return files

    def pair_files(
        self,
        source: Source,
        label_files: Sequence[tuple[Parts, File]],
        reports_orphans: bool = True,
    ) -> Pairing[File, File]:
        """Pair a source's images with label files by their relative paths.

        Args:
            source: gives the images, and the endings of the names.
            label_files: from `list_label_files`.
            reports_orphans: record an error for each label file that no source has an image for.
        """
        labels = _select_by_ending(label_files, source.label_suffix)
        label_paths = {file.path for _, file in labels}
        image_files = [x for x in self.list_images(source) if x[1].path not in label_paths]
        images = _select_by_ending(image_files, source.image_suffix)
        labels = [(strip_image_suffix(key), file) for key, file in labels]
        if self.index.find_file(source.images) and self.index.find_file(source.labels):
            labels = [(key, file) for key, _ in images for _, file in labels]
        affixes = infer_affixes([key for key, _ in images], [key for key, _ in labels])
        if endings := " and ".join(side.ending for side in affixes if side.ending):
            self.accounting.notes.append(f"Names are paired without {endings}.")
        sides = []
        for files, side_affixes in zip((images, labels), affixes, strict=True):
            sides.append(self._index_by_key(source, [(side_affixes.strip(k), x) for k, x in files]))
        pairing = Pairing(*sides)
        if reports_orphans:
            self.orphans += [(source.split, file.path) for file in pairing.orphans.values()]
        return pairing

    def find_image(self, source: Source, stated_name: str, label_file: File) -> str | None:
        """Return the path of the image that an annotation file names.

        Args:
            source: if it has ``images``, only those are searched.
            stated_name: a path from any machine.
            label_file: the annotation file.
        """
        name = stated_name.replace("\\", "/")
        candidates = self.index.find_by_name(os.path.basename(name))
        if source.images:
            pattern = PathPattern(source.images)
            candidates = [
                x for x in candidates if pattern.match((*x.directories, x.name)) is not None
            ]
        else:
            path = os.path.normpath(os.path.join(os.path.dirname(label_file.path), name))
            if "\0" not in path and os.path.isfile(path):
                return path
        for is_preferred in (
            lambda x: fold_name(x.path).endswith(f"/{fold_name(name)}"),
            lambda x: locate_file(x).split == source.split,
            lambda x: locate_file(x).role in IMAGE_WORDS,
            lambda x: x.directories[: len(label_file.directories)] == label_file.directories,
        ):
            candidates = list(filter(is_preferred, candidates)) or candidates
        if len(candidates) > 1:
            raise UserError(
                f"{label_file.path} lists {name}, which may be "
                f"{format_truncated_list(x.path for x in candidates)}. Keep one, or give the "
                "source its `images` in a manifest."
            )
        return candidates[0].path if candidates else None

    def require_image(self, source: Source, stated_name: str, label_file: File) -> str | None:
        """`find_image`, recording an error if there is none."""
        path = self.find_image(source, stated_name, label_file)
        if path is None:
            self.accounting.add_error(
                source.split,
                f"{label_file.path} lists {stated_name}, which is not there. Export the images "
                "too.",
                label_file.path,
            )
        return path

    def parse_shapes(
        self,
        source: Source,
        path: str,
        items: Iterable[tuple[int, Any]],
        parse_shape: Callable[[int, Any], Shape],
        describe_item: Callable[[int, Any], str] = lambda index, _: f"annotation {index + 1}",
    ) -> tuple[list[Shape], list[int]]:
        """Validate and convert annotations, and account for those that are not drawn.

        Args:
            source: its split gets the errors.
            path: the annotation file.
            items: each annotation with its index in the file.
            parse_shape: may raise `InvalidAnnotation` or `SkippedAnnotation`.
            describe_item: names an annotation in a message.

        Returns:
            The shapes, and their indices.
        """
        shapes, indices = [], []
        for index, item in items:
            try:
                shape = parse_shape(index, item)
            except SkippedAnnotation as skipped:
                self.accounting.skip_annotation(path, index, skipped.reason, skipped.warning)
            except _STRUCTURE_ERRORS as error:
                message = f"{path}: {describe_item(index, item)} {_describe_error(error)}."
                self.accounting.add_error(source.split, f"{message} Correct or remove it.", path)
            else:
                shapes.append(shape)
                indices.append(index)
        return shapes, indices

    @contextmanager
    def catch_file_errors(self, source: Source, file: File, format_title: str) -> Iterator[None]:
        """Record a malformed file as an error, and continue with the next."""
        try:
            yield
        except UserError as error:
            self.accounting.add_error(source.split, str(error), file.path)
        except _STRUCTURE_ERRORS as error:
            message = f"{file.path} is not valid {format_title}: it {_describe_error(error)}."
            self.accounting.add_error(source.split, f"{message} Export it again.", file.path)

    def build_sample(
        self, source: Source, image: File, label_path: str, key: str, **fields: Any
    ) -> Sample:
        """Return a sample that was paired by name, under the ``key`` of its `Pairing`."""
        split_key = get_split_key(image, source)
        sort_key = f"{split_key.rpartition('/')[0]}/{key.rpartition('/')[2]}".lstrip("/")
        return Sample(image.path, label_path, split_key, sort_key, **fields)

    def list_format_files(self, format_name: str, suffixes: Collection[str]) -> list[File]:
        """Return the label files of all sources of a format, for decisions that they must share."""
        paths = dict.fromkeys(x.labels for x in self.manifest.sources if x.format == format_name)
        return list({file: None for path in paths for _, file in self._list_files(path, suffixes)})

    @cached_property
    def _patterns(self) -> list[PathPattern]:
        paths = {x for source in self.manifest.sources for x in (source.images, source.labels)}
        return [PathPattern(path) for path in paths if path]

    def _list_files(self, path: str, suffixes: Collection[str]) -> list[tuple[Parts, File]]:
        """An image file belongs to the deepest directory that the manifest names."""
        depth = len(PathPattern(path).parts)
        deeper_patterns = [pattern for pattern in self._patterns if len(pattern.parts) > depth]
        matches = self.index.list_matches(path, suffixes)
        foreign_directories = {
            directories
            for directories in {file.directories for _, file in matches}
            if any(pattern.match(directories) is not None for pattern in deeper_patterns)
        }
        return [
            (parts, file)
            for parts, file in matches
            if file.directories not in foreign_directories or file.suffix not in IMAGE_SUFFIXES
        ]

    def _index_by_key(self, source: Source, files: Iterable[tuple[str, File]]) -> dict[str, File]:
        files_by_key: dict[str, File] = {}
        for key, file in files:
            if (first := files_by_key.setdefault(key, file)) is not file:
                message = f"{first.path} and {file.path} have the same name. Rename or remove one."
                self.accounting.add_error(source.split, message, file.path)
        return files_by_key

    def _build_empty_path_error(
        self, source: Source, key: str, suffixes: Collection[str]
    ) -> UserError:
        kind = "image" if suffixes is IMAGE_SUFFIXES else " or ".join(suffixes)
        return UserError(
            f"{self.manifest.path}: `{key}: {getattr(source, key)}` has no {kind} files under "
            f"{self.manifest.root}. Correct the path, or the format, which is {source.format}.",
        )


def parse_class_name(value: Any) -> str:
    """Return an annotation's class name as text, or raise `InvalidAnnotation`."""
    name = str(value).strip()
    if not name or value is None or isinstance(value, dict | list):
        raise InvalidAnnotation(f"has a class name that is empty or not text: {name[:40]!r}")
    return name


def parse_stated_size(height: Any, width: Any) -> tuple[int, int] | None:
    return (int(float(height)), int(float(width))) if height and width else None


def _select_by_ending(files: Iterable[tuple[Parts, File]], ending: str) -> list[tuple[str, File]]:
    """Return the files whose stem or name has the ending, each with its key without it."""
    ending = fold_name(ending)
    selected = []
    for directories, file in files:
        for name in (fold_name(file.stem), fold_name(file.name)):
            if name.endswith(ending):
                key = "/".join([*map(fold_name, directories), name.removesuffix(ending)])
                selected.append((key, file))
                break
    return selected


def _describe_error(error: Exception) -> str:
    if isinstance(error, InvalidAnnotation):
        return str(error)
    if isinstance(error, KeyError):
        return f"lacks the field {error.args[0]!r}"
    return "has a field of the wrong type or length"
