"""COCO instance annotations: polygons and run-length encodings."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from ...utils.errors import UserError
from ..file_matching import fold_name
from ..prediction_marker import is_unedited_prediction
from ..readers import geometry
from ..readers.geometry import InvalidAnnotation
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
from .file_index import File, FileIndex
from .manifest import Source


class CocoFormat(DatasetFormat):
    name = "coco"

    def propose(self, index: FileIndex) -> list[Source]:
        kinds = _classify_files(index)
        if "instances" not in kinds.values():
            return []
        return [
            Source(
                locate_file(file).split or find_split_word(file.name),
                self.name,
                "",
                file.relative_path,
            )
            for file, kind in kinds.items()
            if kind in ("instances", "boxes", "empty") and _has_counterpart(file, kind, kinds)
        ]

    def explain_rejection(self, index: FileIndex) -> str:
        explanations = {
            "panoptic": "is panoptic COCO. Export instances or masks.",
            "boxes": "has boxes but no outlines. Export it for segmentation.",
            "empty": "is a COCO file whose `annotations` are empty. Export it with its labels.",
        }
        kinds = _classify_files(index).items()
        return next(
            (f"{file.path} {explanations[x]}" for file, x in kinds if x in explanations), ""
        )

    def read(self, source: Source, reader: SourceReader) -> Iterator[Sample]:
        for _, file in reader.list_label_files(source, [".json"]):
            with reader.catch_file_errors(source, file, "COCO"):
                yield from self._read_file(source, reader, file)

    def _read_file(self, source: Source, reader: SourceReader, file: File) -> Iterator[Sample]:
        content = reader.index.read_json(file)
        images = _index_by_id(content["images"], "images", file)
        categories = _index_by_id(content["categories"], "categories", file)
        names = {key: parse_class_name(category["name"]) for key, category in categories.items()}
        reader.accounting.declare_annotations(file.path, len(content["annotations"]))
        items_by_image = defaultdict(list)
        for index, annotation in enumerate(content["annotations"]):
            items_by_image[_normalize_id(annotation["image_id"])].append((index, annotation))
        for image_id in items_by_image.keys() - images.keys():
            reader.accounting.add_error(
                source.split,
                f"{file.path}: {_describe_annotation(*items_by_image[image_id][0])} has image_id "
                f"{image_id}, which is not among `images`. Add the image, or remove its "
                "annotations.",
                file.path,
            )
        reader.stated_names |= dict.fromkeys(_list_class_names(content, categories, names))
        is_prediction = is_unedited_prediction(content, "annotations")

        for image_id, image in images.items():
            path = reader.require_image(source, image["file_name"], file)
            size = parse_stated_size(image.get("height"), image.get("width"))
            items = items_by_image[image_id]
            size = size or _find_rle_size(items)
            parse_shape = partial(_parse_annotation, names, size)
            shapes, indices = reader.parse_shapes(
                source, file.path, items, parse_shape, _describe_annotation
            )
            if path:
                yield Sample(
                    path,
                    file.path,
                    key=fold_name(image["file_name"]),
                    annotations=Annotations(
                        file.path, shapes, sorts_by_area=True, stated_size=size
                    ),
                    annotation_indices=indices,
                    is_prediction=is_prediction,
                )


def _classify_files(index: FileIndex) -> dict[File, str]:
    kinds = {}
    for file in index.filter_by_suffix([".json"]):
        content = index.read_json(file)
        if not (
            isinstance(content, dict) and {"images", "annotations", "categories"} <= content.keys()
        ):
            continue
        items = (
            content["annotations"]
            if isinstance(content["annotations"], list)
            else [{"segmentation": 1}]
        )
        items = [item for item in items if isinstance(item, dict)]
        if "keypoints" in file.stem.lower():
            kinds[file] = "keypoints"
        elif any(item.get("segmentation") for item in items):
            kinds[file] = "instances"
        elif any("segments_info" in item for item in items):
            kinds[file] = "panoptic"
        elif any(item.get("bbox") for item in items):
            kinds[file] = "boxes"
        else:
            kinds[file] = "other" if items or not content["categories"] else "empty"
    return kinds


def _has_counterpart(file: File, kind: str, kinds: Mapping[File, str]) -> bool:
    """A file without outlines is taken only as another split of an export that has some."""

    def remove_split(other: File) -> str:
        words = os.path.splitext(other.name)[0].replace("-", "_").split("_")
        return "_".join(word for word in words if not find_split_word(word))

    others = (other for other, other_kind in kinds.items() if other_kind == "instances")
    return kind == "instances" or remove_split(file) in map(remove_split, others)


def _normalize_id(value: Any) -> str:
    """Tools mix 7, 7.0 and "7"."""
    return (
        str(int(value)) if isinstance(value, float) and value.is_integer() else str(value).strip()
    )


def _index_by_id(entries: Any, field_name: str, file: File) -> dict[str, Any]:
    entries_by_id: dict[str, Any] = {}
    for entry in entries:
        entry_id = _normalize_id(entry["id"])
        if entries_by_id.setdefault(entry_id, entry) != entry:
            raise UserError(
                f"{file.path}: two entries of `{field_name}` have the id {entry_id}, as after a "
                "merge of files. Give each its own id, or list the files separately in a manifest."
            )
    return entries_by_id


def _list_class_names(content: Any, categories: dict[str, Any], names: dict[str, str]) -> list[str]:
    """In the order of their ids. Roboflow's unused parent category, the project, is left out."""
    used_ids = {_normalize_id(item.get("category_id")) for item in content["annotations"]}
    parents = [
        x.get("supercategory") for x in categories.values() if x.get("supercategory") != x["name"]
    ]
    are_numbers = all(isinstance(category["id"], int | float) for category in categories.values())
    ids = sorted(categories, key=lambda key: float(key) if are_numbers else key)  # type: ignore[arg-type,return-value]
    return [names[key] for key in ids if key in used_ids or categories[key]["name"] not in parents]


def _find_rle_size(items: list[tuple[int, Any]]) -> tuple[int, int] | None:
    sizes = (x["segmentation"]["size"] for _, x in items if isinstance(x.get("segmentation"), dict))
    return next((parse_stated_size(*size) for size in sizes), None)


def _describe_annotation(index: int, annotation: Any) -> str:
    return (
        f"the annotation with id {annotation['id']}"
        if "id" in annotation
        else f"annotation {index + 1}"
    )


def _parse_annotation(
    names: Mapping[str, str], image_size: tuple[int, int] | None, index: int, annotation: Any
) -> Shape:
    if "segments_info" in annotation:
        raise InvalidAnnotation("is panoptic, and only instances are read")
    category_id = _normalize_id(annotation["category_id"])
    if category_id not in names:
        raise InvalidAnnotation(f"has category_id {category_id}, which is not among `categories`")
    segmentation = annotation.get("segmentation")
    if isinstance(segmentation, dict):
        return Shape(names[category_id], _parse_rle(segmentation, image_size), index + 1)
    if segmentation:
        rings = segmentation if isinstance(segmentation[0], list) else [segmentation]
        polygons = [geometry.parse_points(ring, 0).ravel() for ring in rings]
        if polygons := [polygon for polygon in polygons if len(polygon) >= 6]:
            return Shape(names[category_id], geometry.CocoPolygons(polygons), index + 1)
    elif annotation.get("bbox"):
        origin, size = np.rint(geometry.parse_points(annotation["bbox"], 2)).clip(0)
        if size.all():
            corners = geometry.list_rectangle_corners(np.array([origin, origin + size - 1]))
            return Shape(None, geometry.Polygon(geometry.convert_to_pixels(corners)), index + 1)
    raise SkippedAnnotation("no polygon with three points", UNSUPPORTED_WARNING)


def _parse_rle(rle: Any, image_size: tuple[int, int] | None) -> geometry.RunLengths:
    size = parse_stated_size(*rle["size"])
    if size is None or size != image_size:
        raise InvalidAnnotation(f"has an RLE of size {rle['size']}, but its image has {image_size}")
    counts = rle["counts"]
    is_compressed = isinstance(counts, str)
    lengths = (
        geometry.decode_coco_counts(counts.encode())
        if is_compressed
        else np.array(counts, np.int64)
    )
    geometry.check_run_lengths(lengths, size)
    return geometry.crop_coco_runs(lengths, size)
