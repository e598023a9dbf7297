"""YOLO segmentation: a text file of normalized polygons for each image."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ...utils.errors import UserError, format_truncated_list
from ...utils.file_io import read_text
from ..file_matching import fold_name
from ..readers import geometry
from ..readers.geometry import InvalidAnnotation
from ..readers.images import IMAGE_SUFFIXES
from ..readers.rasterization import Annotations, Shape
from ..sample import Sample
from .base import DatasetFormat, SourceReader, parse_class_name
from .class_list import CLASS_LIST_NAMES
from .conventions import (
    LABEL_WORDS,
    locate_file,
    pair_locations,
    propose_paired_sources,
    select_images,
    select_main_sources,
)
from .file_index import File, FileIndex, PathPattern, join_path, read_bytes, split_path
from .manifest import MANIFEST_NAME, SPLIT_BY_WORD, SPLITS, Source
from .split_lists import assign_list
from .yaml_text import read_yaml

_PREFERRED_CONFIG_STEMS = ("data", "dataset")
_ROW = re.compile(rb"^[\xef\xbb\xbf \t]*\d+(?:\.0*)?((?:[ \t]+[-+.\deE]+)+)[ \t\r]*$", re.MULTILINE)


class YoloFormat(DatasetFormat):
    name = "yolo"

    def propose(self, index: FileIndex) -> list[Source]:
        texts = _list_texts(index)
        if not any(_count_max_coordinates(file) > 4 for file in texts):
            return []
        images = select_images(map(locate_file, index.filter_by_suffix(IMAGE_SUFFIXES)))
        pairs = pair_locations(images, [locate_file(file) for file in texts])
        sources = propose_paired_sources(self.name, pairs)
        if config_file := _find_config(index):
            sources = _apply_config(index, config_file, sources)
            return [replace(source, names=config_file.relative_path) for source in sources]
        return sources

    def explain_rejection(self, index: FileIndex) -> str:
        if any(map(_count_max_coordinates, _list_texts(index))):
            return f"{index.root} has YOLO boxes but no outlines. Export it for segmentation."
        return ""

    def read(self, source: Source, reader: SourceReader) -> Iterator[Sample]:
        names = _read_names(source, reader)
        reader.stated_names |= dict.fromkeys(names[key] for key in sorted(names))
        list_paths = {other.list for other in reader.manifest.sources}
        files = [
            (parts, file)
            for parts, file in reader.list_label_files(source, [".txt"])
            if file.name.lower() not in CLASS_LIST_NAMES
            and file.relative_path not in list_paths
            and (source.images != source.labels or _is_label_text(file))
        ]
        pairing = reader.pair_files(source, files)
        for key, (image, file) in pairing.pairs.items():
            with reader.catch_file_errors(source, file, "YOLO text"):
                rows = [
                    (number, x.split())
                    for number, x in enumerate(read_text(file.path).splitlines(), 1)
                    if x.strip()
                ]
                reader.accounting.declare_annotations(file.path, len(rows))
                shapes, indices = reader.parse_shapes(
                    source, file.path, enumerate(rows), partial(_parse_row, names), _describe_row
                )
                annotations = Annotations(file.path, shapes, sorts_by_area=True)
                yield reader.build_sample(
                    source,
                    image,
                    file.path,
                    key,
                    annotations=annotations,
                    annotation_indices=indices,
                )
        for key, image in pairing.unlabeled.items():  # YOLO stores no file for an empty image
            yield reader.build_sample(
                source, image, image.path, key, annotations=Annotations(image.path, ())
            )


def _list_texts(index: FileIndex) -> list[File]:
    """Return the text files in label directories, and those beside an image of the same name."""
    image_keys = {
        (x.directories, fold_name(x.stem)) for x in index.filter_by_suffix(IMAGE_SUFFIXES)
    }
    return [
        file
        for file in index.filter_by_suffix([".txt"])
        if file.name.lower() not in CLASS_LIST_NAMES
        and (
            locate_file(file).role in LABEL_WORDS
            or (file.directories, fold_name(file.stem)) in image_keys
        )
    ]


def _count_max_coordinates(file: File) -> int:
    return max((len(row.split()) for row in _ROW.findall(read_bytes(file.path))), default=0)


def _is_label_text(file: File) -> bool:
    return not read_bytes(file.path).strip() or _count_max_coordinates(file) > 0


def _find_config(index: FileIndex) -> File | None:
    """Return the YAML file with `names`: ``data.yaml`` if there is one, or else the only one."""
    files = [
        x for x in index.filter_by_suffix([".yaml", ".yml"]) if x.name.lower() != MANIFEST_NAME
    ]
    preferred = [file for file in files if file.stem.lower() in _PREFERRED_CONFIG_STEMS]
    if preferred:
        return min(preferred, key=lambda x: (len(x.directories), x.stem.lower() != "data"))
    configs = {}
    for file in files:
        with suppress(UserError):  # any other YAML file may lie in a dataset
            if isinstance(content := read_yaml(file.path), dict) and "names" in content:
                configs[file] = [content.get(key) for key in ("names", *SPLITS)]
    if any(config != next(iter(configs.values())) for config in configs.values()):
        paths = format_truncated_list(file.path for file in configs)
        raise UserError(f"{paths} describe the dataset differently. Name the right one data.yaml.")
    return next(iter(configs), None)


def _read_config(path: str) -> dict[str, Any]:
    content = read_yaml(path)
    if not isinstance(content, dict):
        raise UserError(f"{path} has no `key: value` lines. It needs at least `names`.")
    return {key.strip().lower(): value for key, value in content.items()}


def _apply_config(index: FileIndex, config_file: File, conventional: list[Source]) -> list[Source]:
    """The config's splits replace those that the directory names suggest."""
    config = _read_config(config_file.path)
    stated: list[Source] = []
    for word in filter(SPLIT_BY_WORD.get, config):
        split = SPLIT_BY_WORD[word]
        entries = config[word] if isinstance(config[word], list) else [config[word]]
        for entry in filter(None, entries):
            path = _resolve_entry(index, config_file, config.get("path"), str(entry))
            if path is None:
                # Roboflow names the directories of all splits, also of those that it does not have.
                is_one_directory = len(entries) == 1 and not str(entry).lower().endswith(".txt")
                has_fallback = split == "val" or any(x.split in (split, "") for x in conventional)
                if split != "test" and not (is_one_directory and has_fallback):
                    raise UserError(
                        f"{config_file.path}: {word} is {entry}, which is not there. Correct it."
                    )
            elif list_file := index.find_file(path):
                stated += assign_list(index, conventional, list_file, split)
            else:
                stated += _find_labels(index, split, path, conventional)

    def overlaps_stated(source: Source) -> bool:
        paths = [(source.images, other.images) for other in stated if not other.list]
        return any(
            PathPattern(outer).match(split_path(inner)) is not None
            for pair in paths
            for outer, inner in (pair, pair[::-1])
        )

    stated_splits = {source.split for source in stated}
    return stated + [
        source
        for source in select_main_sources(conventional)
        if (source.split or "train") not in stated_splits and not overlaps_stated(source)
    ]


def _resolve_entry(index: FileIndex, config_file: File, base: Any, entry: str) -> str | None:
    """Return the longest tail of a path that exists, since the path may be another machine's."""
    parts = split_path(f"{base if isinstance(base, str) else ''}/{entry}".replace("\\", "/"))
    starts = [
        config_file.directories[:depth] for depth in range(len(config_file.directories), -1, -1)
    ]
    min_length = min(2, len([x for x in split_path(entry.replace("\\", "/")) if x != ".."]))
    for length in range(len(parts), max(min_length - 1, -1), -1):
        for start in starts:
            path = os.path.normpath(join_path((*start, *parts[len(parts) - length :])))
            if index.list_matches(path, IMAGE_SUFFIXES):
                return path
    return None


def _find_labels(
    index: FileIndex, split: str, images: str, conventional: Sequence[Source]
) -> list[Source]:
    """As Ultralytics does, replace the last ``images`` of the path by ``labels``."""
    parts = split_path(images)
    candidates = [
        join_path((*parts[:depth], "labels", *parts[depth + 1 :]))
        for depth in reversed(range(len(parts)))
        if parts[depth].lower() == "images"
    ]
    for labels in candidates[:1]:
        if index.list_matches(labels, [".txt"]):
            return [Source(split, YoloFormat.name, images, labels)]
    pattern = PathPattern(images)
    inside = [x for x in conventional if pattern.match(split_path(x.images)) is not None]
    if not inside and index.list_matches(images, [".txt"]):
        return [Source(split, YoloFormat.name, images, images)]
    return [replace(source, split=split) for source in inside]


def _read_names(source: Source, reader: SourceReader) -> dict[int, str]:
    """Return the class name of each index, from the config or else from the class list."""
    config_file = reader.index.find_file(source.names) if source.names else None
    if source.names and config_file is None:
        raise UserError(f"{reader.manifest.path}: `names: {source.names}` is no file. Correct it.")
    if config_file is None and reader.class_list is None:
        config_file = _find_config(reader.index)
    config = _read_config(config_file.path) if config_file else {}
    if config_file:
        reader.accounting.metadata_paths.add(config_file.path)
        if "kpt_shape" in config:
            raise UserError(
                f"{config_file.path} has `kpt_shape`, so its labels are boxes with keypoints, and "
                "not polygons. Export the dataset for segmentation."
            )
    names = config.get("names")
    if config_file and names:
        return _parse_names(names, config.get("nc"), config_file.path)
    if reader.class_list is None:
        raise UserError(
            f"{reader.index.root} has YOLO's labels, but no data.yaml with their `names`."
        )
    class_list = reader.class_list
    return dict(zip(class_list.values or range(len(class_list)), class_list.names, strict=True))


def _parse_names(names: Any, stated_count: Any, path: str) -> dict[int, str]:
    try:
        if isinstance(names, str):
            raise TypeError
        pairs = list(names.items() if isinstance(names, dict) else enumerate(names))
        parsed = {int(key): parse_class_name(name) for key, name in pairs}
    except (TypeError, ValueError) as error:
        raise UserError(
            f"{path}: `names` must be a list of names, or a mapping from class indices to names."
        ) from error
    if len(parsed) < len(pairs) or (stated_count and str(stated_count) != str(len(parsed))):
        raise UserError(
            f"{path} has {len(pairs)} `names` for {stated_count or len(parsed)} class indices. "
            "Correct `names` or `nc`."
        )
    return parsed


def _describe_row(index: int, row: tuple[int, list[str]]) -> str:
    return f"line {row[0]}"


def _parse_row(names: Mapping[int, str], index: int, row: tuple[int, list[str]]) -> Shape:
    class_text, *coordinates = row[1]
    if not re.fullmatch(r"\d{1,9}(\.0*)?", class_text) or int(float(class_text)) not in names:
        indices = format_truncated_list(sorted(names), 12)
        raise InvalidAnnotation(f"has the class {class_text[:20]!r}, but `names` has {indices}")
    points = geometry.parse_points(coordinates, 2)
    if not (np.abs(points - 0.5) < 1).all():
        raise InvalidAnnotation("has coordinates that are not fractions from 0 to 1")
    if len(points) == 2:  # a box's center and size
        corners = geometry.list_rectangle_corners(points[0] + points[1] * [[-0.5], [0.5]])
        return Shape(None, geometry.NormalizedPolygon(corners), index + 1)
    return Shape(names[int(float(class_text))], geometry.NormalizedPolygon(points), index + 1)
