"""Conversion of saved masks to annotation formats that labeling tools and training can read."""

import json
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..data.formats.class_list import format_class_list
from ..data.label_space import LabelSpace
from ..data.prediction_marker import mark_prediction
from ..data.readers.images import load_array
from ..data.readers.masks import read_mask
from ..data.readers.rasters import Raster, Windowed
from ..utils.errors import UserError
from ..utils.file_io import OutputDirectory
from .georeference import Georeference, read_georeference
from .mask_encoder import DatasetMaskEncoder
from .rasters import open_as_raster
from .vectorization import build_coco_annotations, build_geojson_features, build_labelme_shapes

# The values of --also. Each is written to the subdirectory of its name.
ANNOTATION_FORMATS = ("own", "labelme", "coco", "geojson")
_POLYGON_FORMAT_SUFFIXES = {"labelme": ".json", "geojson": ".geojson"}
_COCO_PATH = Path("coco", "annotations.json")


class SavedMask(NamedTuple):
    """A predicted mask on disk.

    Attributes:
        path: relative to the output directory.
        image_path: the input image.
        source_digest: identifies the input and the model in the output index.
    """

    path: Path
    image_path: Path
    source_digest: str


def list_export_paths(name: str) -> list[Path]:
    """Return every per-image path that some ``--also`` writes for the image ``name``."""
    entries = [("own", ".png"), ("own", ".tif"), *_POLYGON_FORMAT_SUFFIXES.items()]
    return [Path(directory, name + suffix) for directory, suffix in entries]


class AnnotationExporter:
    """Writes the annotation files of one ``predict`` command.

    Args:
        formats: some of `ANNOTATION_FORMATS`.
        label_space: the model's classes.
        outputs: the directory that contains the masks, and receives the annotations.
        tolerance: as for `build_labelme_shapes`.
    """

    def __init__(
        self,
        formats: Sequence[str],
        label_space: LabelSpace,
        outputs: OutputDirectory,
        tolerance: float = 0.0,
    ) -> None:
        if "own" in formats and not label_space.usual_pixels:
            raise UserError(
                "This checkpoint does not record its dataset's mask values, which --also own "
                "needs. Fine-tune it for one iteration on that dataset, and use the new checkpoint."
            )
        self.formats = list(dict.fromkeys(formats))
        self.label_space = label_space
        self.outputs = outputs
        self.tolerance = tolerance
        self._coco_images: list[dict[str, Any]] = []
        self._coco_annotations: list[dict[str, Any]] = []

    def get_per_image_paths(self, mask_path: Path) -> dict[str, Path]:
        """Return the relative path of each file that is made from one mask, by format."""
        suffixes = dict(_POLYGON_FORMAT_SUFFIXES)
        if "own" in self.formats:
            suffixes["own"] = ".tif" if self._mask_encoder.needs_tiff else mask_path.suffix
        return {
            name: Path(name, mask_path.stem + suffixes[name])
            for name in self.formats
            if name in suffixes
        }

    def list_shared_paths(self) -> list[Path]:
        """Return the relative paths of the files that describe all images."""
        paths = [
            Path(name, "classes.txt") for name in self.formats if name in _POLYGON_FORMAT_SUFFIXES
        ]
        if "coco" in self.formats:
            paths.append(_COCO_PATH)
        return paths

    def export_masks(self, masks: Sequence[SavedMask]) -> list[str]:
        """Write all annotation files, and return an error message for each mask that failed."""
        if not self.formats:
            return []
        image_directories = [os.path.abspath(mask.image_path.parent) for mask in masks]
        image_root = os.path.commonpath(image_directories or ["."])
        errors = []
        for mask in masks:
            try:
                self._export_mask(mask, image_root)
            except UserError as error:
                errors.append(str(error))
        self._write_shared_files()
        return errors

    @cached_property
    def _mask_encoder(self) -> DatasetMaskEncoder:
        return DatasetMaskEncoder(self.label_space)

    def _export_mask(self, mask: SavedMask, image_root: str) -> None:
        mask_file = self.outputs.directory / mask.path
        raster = open_as_raster(mask_file)
        paths = self.get_per_image_paths(mask.path)
        if raster and "own" in paths:  # needs no array, so it works at any size
            with self.outputs.stage_file(paths.pop("own"), mask.source_digest) as staged_path:
                self._mask_encoder.write_raster(raster, staged_path)
        if not paths and "coco" not in self.formats:
            return

        labels = self._read_labels(mask_file, raster, mask.image_path)
        if "own" in paths:
            content = self._mask_encoder.encode(labels, paths["own"].suffix)
            self.outputs.write(paths["own"], content, mask.source_digest)
        if "labelme" in paths:
            text = self._serialize_labelme(labels, mask.image_path)
            self.outputs.write(paths["labelme"], text, mask.source_digest)
        if "geojson" in paths:
            georeference = read_georeference(mask_file) if raster else None
            text = self._serialize_geojson(labels, georeference, mask.image_path)
            self.outputs.write(paths["geojson"], text, mask.source_digest)
        if "coco" in self.formats:
            file_name = Path(os.path.relpath(mask.image_path, image_root)).as_posix()
            self._add_coco_image(labels, file_name)

    def _read_labels(self, mask_file: Path, raster: Raster | None, image_path: Path) -> np.ndarray:
        if not raster:
            return read_mask(mask_file, self.label_space)
        windowed = Windowed(lambda box: read_mask(mask_file, self.label_space, box), raster.box)
        return load_array(windowed, image_path)

    def _serialize_labelme(self, labels: np.ndarray, image_path: Path) -> str:
        height, width = labels.shape
        directory = os.path.realpath(self.outputs.directory / "labelme")
        content = {
            "version": "5.0.0",
            "flags": {},
            "shapes": build_labelme_shapes(labels, self.label_space, self.tolerance),
            "imagePath": os.path.relpath(os.path.realpath(image_path), directory),
            "imageData": None,
            "imageHeight": height,
            "imageWidth": width,
        }
        return json.dumps(mark_prediction(content, "shapes"))

    def _serialize_geojson(
        self, labels: np.ndarray, georeference: Georeference | None, image_path: Path
    ) -> str:
        try:
            features = build_geojson_features(labels, self.label_space, georeference)
        except UserError as error:
            raise UserError(
                f"Cannot write GeoJSON for {image_path}: {error}. Correct its georeference."
            ) from error
        return json.dumps(
            mark_prediction({"type": "FeatureCollection", "features": features}, "features")
        )

    def _add_coco_image(self, labels: np.ndarray, file_name: str) -> None:
        height, width = labels.shape
        image_id = len(self._coco_images) + 1
        self._coco_images.append(
            {"id": image_id, "file_name": file_name, "height": height, "width": width}
        )
        for annotation in build_coco_annotations(labels, self.label_space):
            annotation_id = len(self._coco_annotations) + 1
            self._coco_annotations.append({"id": annotation_id, "image_id": image_id, **annotation})

    def _write_shared_files(self) -> None:
        classes = list(enumerate(self.label_space.names))
        coco_dataset = {
            "images": self._coco_images,
            "annotations": self._coco_annotations,
            "categories": [{"id": label + 1, "name": name} for label, name in classes],
        }
        coco_dataset = mark_prediction(coco_dataset, "annotations")
        class_list = format_class_list(self.label_space.names)
        for path in self.list_shared_paths():
            self.outputs.write(path, json.dumps(coco_dataset) if path == _COCO_PATH else class_list)
