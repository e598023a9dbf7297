"""labelme: one JSON file of shapes for each image."""

import base64
import json
import math
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ...utils.errors import UserError
from ..prediction_marker import is_unedited_prediction
from ..readers import geometry
from ..readers.geometry import InvalidAnnotation
from ..readers.images import IMAGE_SUFFIXES
from ..readers.rasterization import Annotations, Shape
from ..sample import Sample
from .base import DatasetFormat, SourceReader, parse_class_name, parse_stated_size
from .conventions import locate_file, pair_locations, propose_paired_sources, select_images
from .file_index import File, FileIndex, read_bytes
from .manifest import Source


class LabelmeFormat(DatasetFormat):
    name = "labelme"

    def propose(self, index: FileIndex) -> list[Source]:
        labels = [
            locate_file(x) for x in index.filter_by_suffix([".json"]) if _is_labelme(index, x)
        ]
        images = select_images(map(locate_file, index.filter_by_suffix(IMAGE_SUFFIXES)))
        pairs = pair_locations(images, labels) if labels else []
        paired_anchors = {label.anchor for _, label in pairs}
        # The others name their image by its path, or embed it.
        others = [(label, label) for label in labels if label.anchor not in paired_anchors]
        other_sources = propose_paired_sources(self.name, others)
        sources = propose_paired_sources(self.name, pairs)
        return sources + [replace(source, images="") for source in other_sources]

    def read(self, source: Source, reader: SourceReader) -> Iterator[Sample]:
        files = reader.list_label_files(source, [".json"])
        labelme_files = [match for match in files if _is_labelme(reader.index, match[1])]
        if files and not labelme_files:
            raise UserError(f"`labels: {source.labels}` has no labelme file, with `shapes`.")
        pairing = reader.pair_files(source, labelme_files, reports_orphans=False)
        images = {label: image.path for image, label in pairing.pairs.values()}
        for _, file in labelme_files:
            with reader.catch_file_errors(source, file, "labelme JSON"):
                yield self._read_file(source, reader, file, images.get(file))

    def _read_file(
        self, source: Source, reader: SourceReader, file: File, paired_path: str | None
    ) -> Sample:
        content = reader.index.read_json(file)
        # The name comes first: a file that was renamed with its image still states the old path.
        stated_path = str(content.get("imagePath") or "").replace("\\", "/").replace("\0", "")
        image_path = paired_path or os.path.normpath(
            os.path.join(os.path.dirname(file.path), stated_path)
        )
        is_embedded = not os.path.isfile(image_path)
        if is_embedded and not content.get("imageData"):
            raise UserError(
                f"{file.path} is for {stated_path}, which is not there. Put it beside it."
            )
        reader.accounting.declare_annotations(file.path, len(content["shapes"]))
        parse_shape = partial(_parse_shape, {})
        shapes, indices = reader.parse_shapes(
            source, file.path, enumerate(content["shapes"]), parse_shape
        )
        size = parse_stated_size(content.get("imageHeight"), content.get("imageWidth"))
        return Sample(
            file.path if is_embedded else image_path,
            file.path,
            key=locate_file(file).key,
            annotations=Annotations(file.path, shapes, stated_size=size),
            annotation_indices=indices,
            read_image_bytes=partial(_read_embedded_image, file.path) if is_embedded else None,
            is_prediction=is_unedited_prediction(content, "shapes"),
        )


def _is_labelme(index: FileIndex, file: File) -> bool:
    content = index.read_json(file)
    return isinstance(content, dict) and "shapes" in content


def _read_embedded_image(path: str) -> bytes:
    try:
        return base64.b64decode(json.loads(read_bytes(path))["imageData"])
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} has `imageData` that is not base64. Export it again.") from error


def _parse_shape(ids_by_group: dict[Any, int], index: int, shape: Any) -> Shape:
    """Shapes with the same label and ``group_id`` are one object."""
    name = parse_class_name(shape["label"])
    group_id = shape.get("group_id")
    object_id = (
        index + 1 if group_id is None else ids_by_group.setdefault((name, group_id), index + 1)
    )
    return Shape(name, _parse_geometry(shape), object_id)


def _parse_geometry(shape: Any) -> geometry.Geometry:
    kind = shape.get("shape_type") or "polygon"
    points = geometry.parse_points(shape["points"], 2 if kind in ("rectangle", "circle") else 1)
    if kind == "rectangle" and len(points) != 4:
        points = geometry.list_rectangle_corners(points[:2])
    if kind in ("polygon", "rectangle", "oriented_rectangle", "rotation"):
        return geometry.Polygon(geometry.convert_to_pixels(points))
    if kind == "circle":
        return geometry.build_circle(points[0], math.dist(*points[:2]))
    if kind == "point":
        return geometry.build_circle(points[0], geometry.STROKE_WIDTH / 2)
    if kind in ("line", "linestrip"):
        return geometry.Stroke(geometry.convert_to_pixels(points))
    if kind == "mask":
        left, top = geometry.convert_to_pixels(np.rint(points[0])).tolist()
        return geometry.PngBitmap(base64.b64decode(shape["mask"]), top, left)
    raise InvalidAnnotation(f"has the unknown shape_type {kind!r}")
