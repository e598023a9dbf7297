"""The VGG Image Annotator's JSON: an export of annotations, or a project of version 2."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...utils.errors import UserError
from ..file_matching import fold_name
from ..readers import geometry
from ..readers.geometry import InvalidAnnotation
from ..readers.rasterization import Annotations, Shape
from ..sample import Sample
from .base import DatasetFormat, SourceReader
from .class_properties import Properties, get_class_name, list_class_like_keys, select_class_keys
from .conventions import find_split_word, locate_file
from .file_index import File, FileIndex
from .manifest import Source


class ViaFormat(DatasetFormat):
    name = "via"

    def propose(self, index: FileIndex) -> list[Source]:
        files = [file for file in index.filter_by_suffix([".json"]) if _list_entries(index, file)]
        keys = _select_keys(index, files)
        return [
            Source(
                locate_file(file).split or find_split_word(file.name),
                self.name,
                labels=file.relative_path,
                class_property=keys,
            )
            for file in files
        ]

    def read(self, source: Source, reader: SourceReader) -> Iterator[Sample]:
        all_files = reader.list_format_files(self.name, [".json"])
        keys = source.class_property
        if keys is None:
            keys = _select_keys(reader.index, all_files)
        if keys is None:
            candidates = list_class_like_keys(_list_attributes(reader.index, all_files))
            raise UserError(
                f"The class of the regions in {source.labels} may be any of the attributes "
                f"{', '.join(candidates)}. Add `class_property: {candidates[0]}` to the manifest."
            )
        for _, file in reader.list_label_files(source, [".json"]):
            with reader.catch_file_errors(source, file, "VIA JSON"):
                yield from self._read_file(source, reader, file, keys)

    def _read_file(
        self, source: Source, reader: SourceReader, file: File, keys: Sequence[str]
    ) -> Iterator[Sample]:
        entries = _list_entries(reader.index, file)
        if not entries:
            raise InvalidAnnotation("has no entries with `filename` and `regions`")
        annotation_count = 0
        for entry in entries:
            items = list(enumerate(_list_regions(entry), annotation_count))
            annotation_count += len(items)
            shapes, indices = reader.parse_shapes(
                source, file.path, items, partial(_parse_region, keys)
            )
            if path := reader.require_image(source, entry["filename"], file):
                yield Sample(
                    path,
                    file.path,
                    key=fold_name(entry["filename"]),
                    annotations=Annotations(file.path, shapes),
                    annotation_indices=indices,
                )
        reader.accounting.declare_annotations(file.path, annotation_count)


def _list_entries(index: FileIndex, file: File) -> list[Any]:
    content = index.read_json(file)
    content = content.get("_via_img_metadata", content) if isinstance(content, dict) else None
    entries = list(content.values()) if isinstance(content, dict) else []
    is_via = any(isinstance(x, dict) and {"filename", "regions"} <= x.keys() for x in entries)
    return entries if is_via else []


def _list_regions(entry: Any) -> Any:
    """Version 1 stores them in a dict."""
    regions = entry["regions"]
    return list(regions.values()) if isinstance(regions, dict) else regions


def _list_attributes(index: FileIndex, files: Sequence[File]) -> list[Properties]:
    """Malformed entries are reported when they are read."""
    entries = [x for file in files for x in _list_entries(index, file) if isinstance(x, dict)]
    regions = [
        x
        for entry in entries
        if isinstance(entry.get("regions"), list | dict)
        for x in _list_regions(entry)
    ]
    attributes = [region.get("region_attributes") for region in regions if isinstance(region, dict)]
    return [x if isinstance(x, dict) else {} for x in attributes]


def _select_keys(index: FileIndex, files: Sequence[File]) -> tuple[str, ...] | None:
    """None if several attributes may be the class."""
    attributes = _list_attributes(index, files)
    keys = select_class_keys(attributes)
    candidates = list_class_like_keys(attributes) or list_class_like_keys(attributes, 1)[:1]
    return keys or (tuple(candidates) if len(candidates) <= 1 else None)


def _parse_region(keys: Sequence[str], index: int, region: Any) -> Shape:
    name = get_class_name(region.get("region_attributes") or {}, keys) if keys else "foreground"
    if not name:
        raise InvalidAnnotation(f"has no value for the attribute {' or '.join(keys)}")
    return Shape(name, _parse_geometry(region["shape_attributes"]), index + 1)


def _parse_geometry(shape: Any) -> geometry.Geometry:
    def parse_attributes(*names: str) -> np.ndarray:
        return geometry.parse_points([shape[name] for name in names])

    kind = shape["name"]
    if kind in ("polygon", "polyline"):
        points = list(zip(shape["all_points_x"], shape["all_points_y"], strict=True))
        vertices = geometry.convert_to_pixels(geometry.parse_points(points, 2))
        return geometry.Polygon(vertices) if kind == "polygon" else geometry.Stroke(vertices)
    if kind == "rect":
        origin, size = parse_attributes("x", "y", "width", "height")
        corners = geometry.list_rectangle_corners(np.array([origin, origin + size - 1]))
        return geometry.Polygon(geometry.convert_to_pixels(corners))
    if kind == "circle":
        center, radii = parse_attributes("cx", "cy", "r", "r")
        return geometry.build_circle(center, radii[0])
    if kind == "point":
        return geometry.build_circle(parse_attributes("cx", "cy")[0], geometry.STROKE_WIDTH / 2)
    if kind == "ellipse":
        center, radii = parse_attributes("cx", "cy", "rx", "ry")
        return geometry.build_ellipse(center, radii, math.degrees(shape.get("theta", 0)))
    raise InvalidAnnotation(f"has the unknown shape {kind!r}")
