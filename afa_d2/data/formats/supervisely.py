"""Supervisely: one JSON file of objects for each image."""

import base64
import zlib
from collections.abc import Iterator
from typing import Any

from ..readers import geometry
from ..readers.geometry import InvalidAnnotation
from ..readers.images import IMAGE_SUFFIXES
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
from .conventions import locate_file, pair_locations, propose_paired_sources, select_images
from .file_index import File, FileIndex
from .manifest import Source

_MAX_BITMAP_BYTES = 1 << 28


class SuperviselyFormat(DatasetFormat):
    name = "supervisely"

    def propose(self, index: FileIndex) -> list[Source]:
        labels = [
            locate_file(x) for x in index.filter_by_suffix([".json"]) if _is_supervisely(index, x)
        ]
        images = select_images(map(locate_file, index.filter_by_suffix(IMAGE_SUFFIXES)))
        return propose_paired_sources(self.name, pair_locations(images, labels)) if labels else []

    def read(self, source: Source, reader: SourceReader) -> Iterator[Sample]:
        files = reader.list_label_files(source, [".json"])
        files = [match for match in files if _is_supervisely(reader.index, match[1])]
        for key, (image, file) in reader.pair_files(source, files).pairs.items():
            with reader.catch_file_errors(source, file, "Supervisely JSON"):
                content = reader.index.read_json(file)
                reader.accounting.declare_annotations(file.path, len(content["objects"]))
                items = enumerate(content["objects"])
                shapes, indices = reader.parse_shapes(source, file.path, items, _parse_object)
                size = parse_stated_size(content["size"]["height"], content["size"]["width"])
                annotations = Annotations(file.path, shapes, stated_size=size)
                yield reader.build_sample(
                    source,
                    image,
                    file.path,
                    key,
                    annotations=annotations,
                    annotation_indices=indices,
                )


def _is_supervisely(index: FileIndex, file: File) -> bool:
    content = index.read_json(file)
    return isinstance(content, dict) and {"objects", "size"} <= content.keys()


def _parse_object(index: int, item: Any) -> Shape:
    name = parse_class_name(item["classTitle"])
    kind = item.get("geometryType") or ("bitmap" if item.get("bitmap") else "polygon")
    if kind in ("bitmap", "alpha_mask"):
        (origin,) = geometry.convert_to_pixels(geometry.parse_points(item["bitmap"]["origin"]))
        try:
            compressed = base64.b64decode(item["bitmap"]["data"])
            content = zlib.decompressobj().decompress(compressed, _MAX_BITMAP_BYTES)
        except zlib.error as error:
            raise InvalidAnnotation("has a bitmap that is not zlib-compressed") from error
        return Shape(name, geometry.PngBitmap(content, int(origin[1]), int(origin[0])), index + 1)
    if kind not in ("polygon", "line", "rectangle"):
        raise SkippedAnnotation(f"geometry of type {kind}", UNSUPPORTED_WARNING)
    points = geometry.convert_to_pixels(geometry.parse_points(item["points"]["exterior"], 2))
    if kind == "rectangle":
        return Shape(None, geometry.Polygon(geometry.list_rectangle_corners(points)), index + 1)
    if kind == "line":
        return Shape(name, geometry.Stroke(points), index + 1)
    holes = [geometry.parse_points(hole) for hole in item["points"].get("interior") or ()]
    return Shape(
        name, geometry.Polygon(points, list(map(geometry.convert_to_pixels, holes))), index + 1
    )
