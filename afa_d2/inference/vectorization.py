"""Conversion of label maps to labelme shapes, COCO annotations and GeoJSON features."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import cv2
import numpy as np
from pycocotools import mask as coco_mask

from ..data.label_space import UNCOVERED, LabelSpace
from .georeference import Georeference
from .regions import extract_regions

_MIN_POLYGON_VERTICES = 3


class _Contour(NamedTuple):
    """The outer contour of a 4-connected region. ``points`` is (n, 2) x and y of border pixels."""

    label: int
    points: np.ndarray
    box_area: int


def build_labelme_shapes(
    labels: np.ndarray, label_space: LabelSpace, tolerance: float = 0.0
) -> list[dict[str, Any]]:
    """Return the ``shapes`` of a labelme file.

    labelme polygons have no holes, so a region inside a hole is listed later and drawn on top.

    Args:
        labels: (H, W) class indices.
        label_space: the classes.
        tolerance: contours are simplified, moving by at most this many pixels. 0 is lossless.
    """
    background = _get_background_label(label_space)
    contours = sorted(_find_contours(labels), key=lambda contour: -contour.box_area)
    is_covered = np.zeros(labels.shape, np.uint8)
    shapes = []
    for label, points, _ in contours:
        first_x, first_y = points[0]
        if label == background and not is_covered[first_y, first_x]:
            continue
        cv2.fillPoly(is_covered, [points], 1)
        simplified = cv2.approxPolyDP(points, tolerance, closed=True)[:, 0] if tolerance else points
        points = simplified if len(simplified) >= _MIN_POLYGON_VERTICES else points
        vertex_count = max(len(points), _MIN_POLYGON_VERTICES)
        shapes.append(
            {
                "label": label_space.names[label] if label < len(label_space) else "__ignore__",
                "points": np.resize(points, (vertex_count, 2)).tolist(),
                "group_id": None,
                "shape_type": "polygon",
                "flags": {},
            }
        )
    return shapes


def build_coco_annotations(labels: np.ndarray, label_space: LabelSpace) -> Iterator[dict[str, Any]]:
    """Yield one run-length encoded annotation per foreground class that is present.

    Args:
        labels: (H, W) class indices. A class's ``category_id`` is its index + 1.
        label_space: the classes.
    """
    background = _get_background_label(label_space)
    for label in np.unique(labels).tolist():
        if label < len(label_space) and label != background:
            rle = coco_mask.encode(np.asfortranarray(labels == label).view(np.uint8))
            yield {
                "category_id": label + 1,
                "segmentation": {"size": rle["size"], "counts": rle["counts"].decode()},
                "area": int(coco_mask.area(rle)),
                "bbox": coco_mask.toBbox(rle).tolist(),
                "iscrowd": 1,
            }


def build_geojson_features(
    labels: np.ndarray, label_space: LabelSpace, georeference: Georeference | None
) -> list[dict[str, Any]]:
    """Return one GeoJSON feature per foreground region.

    Args:
        labels: (H, W) class indices.
        label_space: the classes.
        georeference: with a CRS, coordinates are longitude and latitude; without, they are in its
            units. With None, they are pixels.
    """
    is_foreground = (labels < len(label_space)) & (labels != _get_background_label(label_space))
    transform = georeference.transform if georeference else None
    regions = list(extract_regions(labels, is_foreground, transform))
    geometries = [region.geometry for region in regions]
    if georeference and geometries:
        geometries = georeference.reproject_polygons(geometries)
    return [
        {
            "type": "Feature",
            "properties": {"class": label_space.names[region.label]},
            "geometry": geometry,
        }
        for region, geometry in zip(regions, geometries, strict=True)
    ]


def _find_contours(labels: np.ndarray) -> Iterator[_Contour]:
    """Yield each region's contour through the centers of its border pixels.

    labelme fills a polygon including the pixels on its edges, so the pixel-corner polygons of
    `extract_regions` would come back one pixel too large.
    """
    for label in np.unique(labels).tolist():
        class_mask = (labels == label).view(np.uint8)
        count, components, stats, _ = cv2.connectedComponentsWithStats(class_mask, connectivity=4)
        for index in range(1, count):  # component 0 is the other classes
            left, top, width, height, _ = stats[index].tolist()
            region_mask = components[top : top + height, left : left + width] == index
            (contour,), _ = cv2.findContours(
                region_mask.view(np.uint8),
                cv2.RETR_EXTERNAL,
                cv2.CHAIN_APPROX_SIMPLE,
                offset=(left, top),
            )
            yield _Contour(label, points=contour[:, 0], box_area=width * height)


def _get_background_label(label_space: LabelSpace) -> int:
    """Return the label that readers assign to pixels outside every shape."""
    return label_space.name_to_label[UNCOVERED]
