"""Vector labels: GeoJSON, GeoPackage and shapefiles, in map or pixel coordinates."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ...utils.errors import UserError, format_truncated_list
from ..prediction_marker import is_unedited_prediction
from ..readers.images import IMAGE_SUFFIXES, open_file
from ..readers.rasterization import Shape, VectorAnnotations, compute_footprint
from ..readers.rasters import TIFF_SUFFIXES, Raster
from ..sample import Sample
from .base import UNSUPPORTED_WARNING, DatasetFormat, SkippedAnnotation, SourceReader
from .class_properties import Properties, get_class_name, list_class_like_keys, select_class_keys
from .conventions import locate_file, pair_locations, propose_paired_sources, select_images
from .file_index import File, FileIndex, join_path
from .manifest import Source
from .vector_files import (
    SHAPEFILE_SIDECARS,
    VECTOR_SUFFIXES,
    Layer,
    is_vector_file,
    parse_geometry,
    read_layer,
)

_OUTSIDE_WARNING = (
    "{count} label files lie entirely outside their images, which are left out. Check their "
    "coordinate reference system: {items}."
)
_PARTLY_OUTSIDE_WARNING = "{count} features lie outside the images, and are skipped: {items}."
_UNCLASSIFIED_WARNING = "{count} features have no class; their pixels are ignored: {items}."
_ONE_CLASS_WARNING = (
    "All features are read as one class. If an attribute holds the class, name it in the manifest: "
    "`class_property:` and one of {items}."
)


class VectorFormat(DatasetFormat):
    name = "vector"

    def propose(self, index: FileIndex) -> list[Source]:
        files = [x for x in index.filter_by_suffix(VECTOR_SUFFIXES) if is_vector_file(index, x)]
        if not files:
            return []
        images = select_images(map(locate_file, index.filter_by_suffix(IMAGE_SUFFIXES)))
        pairs = pair_locations(images, [locate_file(file) for file in files])
        sources = propose_paired_sources(self.name, pairs)
        if not sources and len(files) == 1:  # one layer for all rasters
            directories = {
                (x.split, join_path(x.anchor)): None
                for x in images
                if x.file.suffix in TIFF_SUFFIXES
            }
            sources = [
                Source(split, self.name, x, files[0].relative_path) for split, x in directories
            ]
        keys = select_class_keys(_list_properties(index, files, ""))
        return [replace(source, class_property=keys or None) for source in sources]

    def read(self, source: Source, reader: SourceReader) -> Iterator[Sample]:
        matches = reader.list_label_files(source, VECTOR_SUFFIXES)
        matches = [match for match in matches if is_vector_file(reader.index, match[1])]
        images_by_file: dict[File, dict[str, File]] = {}
        if matches and reader.index.find_file(source.labels):
            images = [image for _, image in reader.list_images(source)]
            images_by_file[matches[0][1]] = {image.relative_path: image for image in images}
        else:
            for key, (image, file) in reader.pair_files(source, matches).pairs.items():
                images_by_file[file] = {key: image}
        keys = self._select_keys(source, reader)
        for file, images_by_key in images_by_file.items():
            with reader.catch_file_errors(source, file, "GeoJSON"):
                yield from self._read_file(source, reader, file, images_by_key, keys)

    def _select_keys(self, source: Source, reader: SourceReader) -> Sequence[str]:
        if self.name not in reader.decisions:
            files = reader.list_format_files(self.name, VECTOR_SUFFIXES)
            files = [file for file in files if is_vector_file(reader.index, file)]
            layer_names = {x.layer for x in reader.manifest.sources if x.format == self.name}
            reader.decisions[self.name] = [
                x for name in layer_names for x in _list_properties(reader.index, files, name)
            ]
        properties = reader.decisions[self.name]
        keys = source.class_property
        if keys is None:
            keys = select_class_keys(properties)
            for key in () if keys else list_class_like_keys(properties):
                reader.accounting.add_warning(_ONE_CLASS_WARNING, key)
        elif keys and properties and not any(get_class_name(x, keys) for x in properties):
            attributes = format_truncated_list(sorted({key for x in properties for key in x}), 20)
            raise UserError(
                f"No feature in {source.labels} has the attribute {' or '.join(keys)}. Set "
                f"class_property to one of {attributes}."
            )
        return keys

    def _read_file(
        self,
        source: Source,
        reader: SourceReader,
        file: File,
        images_by_key: dict[str, File],
        keys: Sequence[str],
    ) -> Iterator[Sample]:
        import shapely

        accounting = reader.accounting
        layer = read_layer(reader.index, file, source.layer)
        accounting.declare_annotations(file.path, len(layer.geometries))
        items = enumerate(zip(layer.geometries, layer.properties, strict=True))
        shapes, _ = reader.parse_shapes(source, file.path, items, partial(_parse_feature, keys))
        shapes = _remove_regions_of_interest(shapes, reader, file)
        is_json = file.suffix not in (".gpkg", ".shp")
        content = reader.index.read_json(file) if is_json else None
        sidecars = [
            os.path.splitext(file.path)[0] + x for x in SHAPEFILE_SIDECARS if file.suffix == ".shp"
        ]
        trees: dict[Any, Any] = {}
        for key, image in images_by_key.items():
            crs, transform, size = _read_grid(image)
            if crs not in trees:
                trees[crs] = shapely.STRtree(_reproject(shapes, layer, crs, file))
            tree = trees[crs]
            indices = sorted(tree.query(compute_footprint((0, size[0], 0, size[1]), transform)))
            visible = [shapes[index]._replace(geometry=tree.geometries[index]) for index in indices]
            sample = reader.build_sample(
                source,
                image,
                file.path,
                key,
                annotations=VectorAnnotations(file.path, visible, transform=transform),
                annotation_indices=[shape.object_id - 1 for shape in visible],
                extra_paths=list(filter(os.path.exists, sidecars)),
                is_prediction=is_unedited_prediction(content, "features"),
            )
            if shapes and not visible and not reader.index.find_file(source.labels):
                indices = [shape.object_id - 1 for shape in shapes]
                accounting.skip_sample(
                    replace(sample, annotation_indices=indices), "labels outside the image"
                )
                accounting.add_warning(_OUTSIDE_WARNING, file.path)
                return
            yield sample
        accounting.set_default_outcome(file.path, "outside the images", _PARTLY_OUTSIDE_WARNING)


def _list_properties(index: FileIndex, files: Sequence[File], layer_name: str) -> list[Properties]:
    properties: list[Properties] = []
    for file in files:
        with suppress(AttributeError, KeyError, TypeError, ValueError):  # reported when it is read
            properties += read_layer(index, file, layer_name).properties
    return properties


def _parse_feature(keys: Sequence[str], index: int, item: tuple[Any, Properties]) -> Shape:
    import shapely

    stored_geometry, properties = item
    parts = [geometry] if (geometry := parse_geometry(stored_geometry)) else []
    polygons = []
    while parts:
        part = parts.pop(0)
        if part.geom_type == "Polygon":
            polygons += [] if part.is_empty else [part]
        else:
            parts += getattr(part, "geoms", ())
    if not polygons:
        kind = geometry.geom_type if geometry else "null"
        raise SkippedAnnotation(f"geometry of type {kind}", UNSUPPORTED_WARNING)
    name = get_class_name(properties, keys) if keys else "foreground"
    geometry = polygons[0] if len(polygons) == 1 else shapely.MultiPolygon(polygons)
    return Shape(name or None, geometry, index + 1)


def _remove_regions_of_interest(
    shapes: list[Shape], reader: SourceReader, file: File
) -> list[Shape]:
    """An unclassified feature around classified ones only marks where they were drawn."""
    import shapely

    classified = shapely.STRtree([shape.geometry for shape in shapes if shape.class_name])
    kept = []
    for shape in shapes:
        index = shape.object_id - 1
        if shape.class_name is None and len(classified.query(shape.geometry.envelope, "contains")):
            reader.accounting.skip_annotation(
                file.path, index, "an unclassified region of interest"
            )
            continue
        if shape.class_name is None:
            reader.accounting.add_warning(_UNCLASSIFIED_WARNING, f"{file.name}#{index}")
        kept.append(shape)
    return kept


def _read_grid(image: File) -> tuple[Any, Any, tuple[int, int]]:
    """Return the image's CRS or None, its affine transform and its (H, W)."""
    from rasterio import Affine

    file = open_file(image.path)
    if isinstance(file, Raster):
        return file.crs, file.transform, file.size
    return None, Affine.identity(), (file.height, file.width)


def _reproject(shapes: Sequence[Shape], layer: Layer, image_crs: Any, file: File) -> Any:
    """Return the geometries in the image's coordinates."""
    import shapely
    from rasterio.warp import transform

    geometries = np.array([shape.geometry for shape in shapes], object)
    if not (image_crs and shapes):
        return geometries
    if layer.crs is None:
        could_be_degrees = (abs(shapely.get_coordinates(geometries)) <= (180, 90)).all()
        if file.suffix in (".gpkg", ".shp") or not could_be_degrees:
            return geometries
    layer_crs = str(layer.crs or "OGC:CRS84")
    # GDAL would open any other text as a path or a URL.
    is_identifier = re.fullmatch(
        r"(?i)(urn:ogc:def:crs:|epsg:|esri:|ogc:)[\w:.]+|\w+\[.*\]", layer_crs
    )

    def transform_points(points: np.ndarray) -> np.ndarray:
        return np.array(transform(layer_crs, image_crs, *points.T)).T

    message = (
        f"{file.path} cannot be transformed from its `crs`, {layer_crs[:60]!r}, to {image_crs}."
    )
    if not is_identifier:
        raise UserError(f"{message} Export it with an EPSG code.")
    try:
        return shapely.transform(geometries, transform_points)
    except Exception as error:  # rasterio's errors from PROJ have no public base class
        raise UserError(f"{message} Check that `crs` is that of its coordinates.") from error
