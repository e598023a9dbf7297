"""CVAT for images 1.1: one XML file for all images."""

from collections.abc import Iterator
from functools import partial
from typing import Any
from xml.etree import ElementTree

import numpy as np

from ...utils.errors import UserError
from ..file_matching import fold_name
from ..readers import geometry
from ..readers.geometry import InvalidAnnotation
from ..readers.images import MAX_PIXELS
from ..readers.rasterization import Annotations, Shape
from ..sample import Sample
from .base import (
    UNSUPPORTED_WARNING,
    DatasetFormat,
    SkippedAnnotation,
    SourceReader,
    parse_class_name,
    parse_stated_size,
)
from .conventions import find_split_word, locate_file
from .file_index import File, FileIndex, read_bytes
from .manifest import Source

_OUTLINE_TAGS = ("polygon", "mask", "ellipse", "polyline")
_SUBSET_WARNING = "{count} annotations are in a CVAT subset that no source names: {items}."


class CvatFormat(DatasetFormat):
    name = "cvat"

    def propose(self, index: FileIndex) -> list[Source]:
        roots = _parse_files(index)
        if not any(_has_outlines(root) for root in roots.values()):
            return []
        sources = []
        for file, root in roots.items():
            file_split = locate_file(file).split or find_split_word(file.name)
            subsets = list(
                dict.fromkeys(image.get("subset", "") for image in root.findall("image"))
            )
            if not any(map(find_split_word, subsets)):
                subsets = [""]
            for subset in subsets:
                split = find_split_word(subset) or file_split
                sources.append(Source(split, self.name, labels=file.relative_path, subset=subset))
        return sources

    def explain_rejection(self, index: FileIndex) -> str:
        for file, root in _parse_files(index).items():
            if root.find("track") is not None:
                return f"{file.path} is CVAT for video. Export it as CVAT for images, with images."
            return f"{file.path} has no polygons or masks. Export a segmentation task."
        return ""

    def read(self, source: Source, reader: SourceReader) -> Iterator[Sample]:
        for _, file in reader.list_label_files(source, [".xml"]):
            with reader.catch_file_errors(source, file, "CVAT XML"):
                yield from self._read_file(source, reader, file)

    def _read_file(self, source: Source, reader: SourceReader, file: File) -> Iterator[Sample]:
        root = _parse_xml(file)
        if root.find("track") is not None:
            raise UserError(f"{file.path} is CVAT for video. Export it as CVAT for images.")
        names = (label.findtext("name") for label in root.iterfind("meta/*/labels/label"))
        reader.stated_names |= dict.fromkeys(map(parse_class_name, names))
        if source.subset:
            reader.accounting.set_default_outcome(file.path, "in another subset", _SUBSET_WARNING)
        annotation_count = 0
        for image in root.findall("image"):
            items = list(enumerate(image, annotation_count))
            annotation_count += len(items)
            if source.subset and fold_name(image.get("subset", "")) != fold_name(source.subset):
                continue
            path = reader.require_image(source, image.attrib["name"], file)
            items.sort(key=lambda item: int(item[1].get("z_order", 0)))
            shapes, indices = reader.parse_shapes(
                source, file.path, items, partial(_parse_element, {})
            )
            size = parse_stated_size(image.get("height"), image.get("width"))
            if path:
                yield Sample(
                    path,
                    file.path,
                    key=fold_name(image.attrib["name"]),
                    annotations=Annotations(file.path, shapes, stated_size=size),
                    annotation_indices=indices,
                )
        reader.accounting.declare_annotations(file.path, annotation_count)


def _parse_files(index: FileIndex) -> dict[File, Any]:
    files = index.filter_by_suffix([".xml"])
    return {
        file: _parse_xml(file) for file in files if b"<annotations" in read_bytes(file.path)[:1024]
    }


def _parse_xml(file: File) -> Any:
    """Expat limits entity expansion, and ElementTree resolves no external entity."""
    try:
        return ElementTree.fromstring(read_bytes(file.path))
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        line = f" at line {error.position[0]}" if isinstance(error, ElementTree.ParseError) else ""
        raise UserError(f"{file.path} is not valid XML{line}. Export it again.") from error


def _has_outlines(root: Any) -> bool:
    return any(element.tag in _OUTLINE_TAGS for element in root.iterfind("image/*"))


def _parse_element(ids_by_group: dict[Any, int], index: int, element: Any) -> Shape:
    """Shapes with the same label and a ``group_id`` other than 0 are one object."""
    if element.tag == "tag":
        raise SkippedAnnotation("a tag of the whole image")
    if element.tag not in (*_OUTLINE_TAGS, "box"):
        raise SkippedAnnotation(f"geometry of type {element.tag}", UNSUPPORTED_WARNING)
    name = parse_class_name(element.attrib["label"])
    group_id = element.get("group_id", "0")
    object_id = (
        index + 1 if group_id == "0" else ids_by_group.setdefault((name, group_id), index + 1)
    )
    return Shape(None if element.tag == "box" else name, _parse_geometry(element), object_id)


def _parse_geometry(element: Any) -> geometry.Geometry:
    def parse_attributes(*names: str) -> np.ndarray:
        return geometry.parse_points([element.attrib[name] for name in names])

    if element.tag == "box":
        corners = geometry.list_rectangle_corners(parse_attributes("xtl", "ytl", "xbr", "ybr"))
        return geometry.Polygon(geometry.convert_to_pixels(corners))
    if element.tag == "ellipse":
        center, radii = parse_attributes("cx", "cy", "rx", "ry")
        return geometry.build_ellipse(center, radii, float(element.get("rotation", 0)))
    if element.tag == "mask":
        bounds = geometry.convert_to_pixels(parse_attributes("left", "top", "width", "height"))
        (left, top), (width, height) = bounds.tolist()
        if width * height > MAX_PIXELS:
            raise InvalidAnnotation(f"is {height}×{width}, over the limit of {MAX_PIXELS:,} pixels")
        lengths = np.array(element.attrib["rle"].split(","), np.int64)
        geometry.check_run_lengths(lengths, (height, width))
        return geometry.RunLengths(lengths, (top, top + height, left, left + width))
    pairs = [point.split(",") for point in element.attrib["points"].strip("; ").split(";")]
    vertices = geometry.convert_to_pixels(geometry.parse_points(pairs, 2))
    return geometry.Polygon(vertices) if element.tag == "polygon" else geometry.Stroke(vertices)
