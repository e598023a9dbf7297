"""Reading the features of GeoJSON files, GeoPackages and shapefiles."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...utils.errors import UserError
from ..readers.geometry import InvalidAnnotation
from .class_properties import Properties
from .file_index import File, FileIndex

VECTOR_SUFFIXES = (".geojson", ".json", ".gpkg", ".shp")
SHAPEFILE_SIDECARS = (".dbf", ".shx", ".prj", ".cpg")
# GDAL selects its driver by content, and some drivers open other files and hosts.
_MAGIC_BYTES = {".gpkg": b"SQLite format 3\0", ".shp": b"\0\0\x27\x0a"}


class Layer(NamedTuple):
    geometries: list[Any]  # GeoJSON mappings or WKB, for `parse_geometry`
    properties: Sequence[Properties]
    crs: str | None


def is_vector_file(index: FileIndex, file: File) -> bool:
    if file.suffix != ".json":
        return file.suffix in VECTOR_SUFFIXES
    content = index.read_json(file)
    first = content[0] if isinstance(content, list) and content else content
    return isinstance(first, dict) and first.get("type") in ("FeatureCollection", "Feature")


def read_layer(index: FileIndex, file: File, layer_name: str = "") -> Layer:
    """Read all features.

    Args:
        index: caches JSON.
        file: of one of the `VECTOR_SUFFIXES`.
        layer_name: of a GeoPackage with several layers.
    """
    if file.suffix in _MAGIC_BYTES:
        return _read_with_pyogrio(file, layer_name)
    # Not with pyogrio: GDAL rejects QuPath's lists of features, and downloads a linked `crs`.
    content = index.read_json(file)
    if isinstance(content, list):
        content = {"features": content}
    features = content.get("features", [content])
    properties = [dict(feature.get("properties") or {}) for feature in features]
    crs = content["crs"]["properties"]["name"] if content.get("crs") else None
    return Layer([feature.get("geometry") for feature in features], properties, crs)


def parse_geometry(stored: Any) -> Any:
    """Return a finite shapely geometry or None, or raise `InvalidAnnotation`."""
    import shapely

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about NaN, which is reported below
            is_wkb = isinstance(stored, bytes)
            geometry = (
                shapely.from_wkb(stored) if is_wkb else stored and shapely.geometry.shape(stored)
            )
    except (shapely.errors.ShapelyError, RecursionError, ValueError) as error:
        raise InvalidAnnotation("has a malformed geometry") from error
    if geometry and not np.isfinite(shapely.get_coordinates(geometry)).all():
        raise InvalidAnnotation("has a coordinate that is NaN or infinite")
    return geometry or None


def _read_with_pyogrio(file: File, layer_name: str) -> Layer:
    import pyogrio

    with open(file.path, "rb") as stream:
        has_magic = stream.read(16).startswith(_MAGIC_BYTES[file.suffix])
    remedy = "Copy it with its .shx and .dbf files" if file.suffix == ".shp" else "Export it again"
    error_message = f"{file.path} is not a readable {file.suffix} file. {remedy}."
    if not has_magic:
        raise UserError(error_message)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # GDAL's, about conformance
            names = [name for name, kind in pyogrio.list_layers(file.path) if kind]
            if (layer_name not in names) if layer_name else len(names) != 1:
                raise UserError(
                    f"{file.path} has the layers {', '.join(names) or 'none'}. Select one with "
                    "`layer: NAME` in the manifest."
                )
            metadata, _, geometries, columns = pyogrio.raw.read(file.path, layer_name or names[0])
    except (RuntimeError, UnicodeError) as error:
        raise UserError(error_message) from error
    columns_by_name = dict(zip(metadata["fields"], (x.tolist() for x in columns), strict=True))
    properties = [
        {key: x[row] for key, x in columns_by_name.items()} for row in range(len(geometries))
    ]
    return Layer(list(geometries), properties, metadata["crs"])
