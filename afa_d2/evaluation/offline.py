"""Offline evaluation of predictions that any program has saved as files."""

import logging
import re
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..data import Record, read_labels
from ..data.datasets.bdd100k import decode_rle, read_frames
from ..data.disk_cache import compute_records_digest
from ..data.file_matching import match_files, walk_files
from ..data.label_space import require_same_classes
from ..data.readers.labels import get_image_path
from ..data.readers.masks import decode_classes_tag
from ..data.readers.rasters import TIFF_SUFFIXES, Raster
from ..data.records import detect_mask_encoding
from ..inference.annotation_export import ANNOTATION_FORMATS
from ..inference.writers import OVERLAY_DIRECTORY, UNFINISHED_MARKER_NAME
from ..utils.distributed import map_across_ranks
from ..utils.errors import UserError, format_truncated_list
from ..utils.file_io import OutputDirectory
from .build import build_evaluator
from .evaluator import Evaluator, Metrics
from .provenance import PREVIOUS_DIRECTORY, describe_data, save_results

logger = logging.getLogger(__name__)

_MASK_SUFFIXES = (".png", *TIFF_SUFFIXES)
# In these subdirectories, `afa-d2 predict` saves other artifacts under the names of the masks.
_ARTIFACT_DIRECTORIES = frozenset(
    [OVERLAY_DIRECTORY, "confidence", "attention", *ANNOTATION_FORMATS]
)
_PREVIOUS_RESULT_PATTERN = re.compile(rf"{PREVIOUS_DIRECTORY}/[0-9a-f]{{24}}/")


def evaluate_saved_predictions(
    dataset_name: str, predictions: Path, outputs: OutputDirectory | None = None, nms: bool = True
) -> Metrics:
    """Evaluate saved predictions against a dataset's ground truth.

    Args:
        dataset_name: the name of a registered dataset with labels.
        predictions: a directory of files that are named after the dataset's images, or one
            Scalabel JSON file.
        outputs: receives the metrics and plots. With None, no files are written.
        nms: whether to apply non-maximum suppression to boundary maps.
    """
    evaluator = build_evaluator(dataset_name, nms=nms)
    records = list(evaluator.records.values())
    if "sem_seg_file_name" not in records[0]:
        raise UserError(f"{dataset_name} has no labels to evaluate against. Use its val split.")
    if (predictions / UNFINISHED_MARKER_NAME).exists():
        raise UserError(
            f"afa-d2 predict has not finished in {predictions}, so the directory may mix the "
            "results of several models. Run that command again to resume it."
        )
    if predictions.is_file():
        paths = [predictions]
    else:
        paths = _find_prediction_files(predictions, evaluator)
    with ExitStack() as stack:
        if outputs:
            settings = describe_data(evaluator, records)
            settings["predictions"] = str(predictions.resolve())
            prediction_records = [{"file_name": path} for path in paths]
            settings["predictions_digest"] = compute_records_digest(prediction_records)
            if evaluator.task == "boundary":
                settings["nms"] = nms
            stack.enter_context(save_results(evaluator, outputs, settings))
        measures = _measure_predictions(evaluator, predictions, paths)
        metrics = evaluator.summarise(measures)
        evaluator.save_scores(metrics, len(records))
    return metrics


def _find_prediction_files(directory: Path, evaluator: Evaluator) -> list[Path]:
    """List the files of the first of ``evaluator.saved_suffixes`` that occurs in ``directory``."""
    for suffix in evaluator.saved_suffixes:
        suffixes = _MASK_SUFFIXES if suffix == ".png" else [suffix]
        paths = [
            path
            for path in walk_files(directory, suffixes)
            if not _is_excluded(path.relative_to(directory))
        ]
        if paths:
            logger.info("Evaluating the %s files in %s.", suffix, directory)
            return paths
    return []


def _is_excluded(relative_path: Path) -> bool:
    """Return whether a file is another artifact, or belongs to an archived evaluation result."""
    if not _ARTIFACT_DIRECTORIES.isdisjoint(relative_path.parts[:1]):
        return True
    return bool(_PREVIOUS_RESULT_PATTERN.match(relative_path.as_posix()))


def _measure_predictions(
    evaluator: Evaluator, predictions: Path, paths: list[Path]
) -> dict[str, Any]:
    """Return ``evaluator.measure`` of each image, by the image's file name."""
    frames = read_frames(predictions) if predictions.is_file() else None
    if frames is not None:  # Frames are matched to images as if they were files.
        paths = [Path(f"{frame_name}.rle") for frame_name in frames]
    path_by_image = _match_predictions(evaluator, predictions, paths)
    if evaluator.task == "sem_seg":
        _configure_mask_encoding(evaluator, path_by_image.values())

    def measure_record(record: Record) -> Any:
        path = path_by_image[get_image_path(record)]
        if path is None:
            prediction = np.full_like(read_labels(record), evaluator.label_space.ignore)
        elif frames is not None:
            description = f"{path.stem} in {predictions}"
            shape = read_labels(record).shape
            prediction = decode_rle(frames[path.stem], evaluator.label_space, description, shape)
        else:
            prediction = evaluator.read_saved(path, record)
        return evaluator.measure(record, prediction)

    records = list(evaluator.records.values())
    measures = map_across_ranks(measure_record, records, "Evaluating")
    return dict(zip(evaluator.records, measures, strict=True))


def _match_predictions(
    evaluator: Evaluator, predictions: Path, paths: list[Path]
) -> dict[str, Path | None]:
    """Map each image path to its prediction, or to None if the evaluator accepts missing ones."""
    record_by_image = {get_image_path(record): record for record in evaluator.records.values()}
    image_ids = [str(record["image_id"]) for record in record_by_image.values()]
    matched_paths = match_files(list(record_by_image), paths, image_ids)
    path_by_image = dict(zip(record_by_image, matched_paths, strict=True))

    missing_names = [
        record_by_image[image]["name"] for image, path in path_by_image.items() if path is None
    ]
    if missing_names:
        message = f"{predictions} has no prediction for {format_truncated_list(missing_names)}."
        if len(missing_names) == len(path_by_image) or not evaluator.scores_missing_files:
            expected_name = f"<image name>{evaluator.saved_suffixes[0]}"
            raise UserError(f"{message} Save each as {expected_name}, as `afa-d2 predict` does.")
        logger.warning(
            "%s All their pixels count as false negatives, as in the official toolkit.", message
        )
    return path_by_image


def _configure_mask_encoding(evaluator: Evaluator, paths: Iterable[Path | None]) -> None:
    """Detect the encoding from the masks' pixels, unless all headers indicate class indices."""
    mask_paths = [path for path in paths if path and path.suffix.lower() in _MASK_SUFFIXES]
    # A list and not a generator, so that the class names in every header are checked.
    has_indices = [_has_class_index_header(path, evaluator) for path in mask_paths]
    if not all(has_indices):
        file_names = [str(path) for path in mask_paths]
        evaluator.saved_space = detect_mask_encoding(file_names, evaluator.saved_space)


def _has_class_index_header(path: Path, evaluator: Evaluator) -> bool:
    """Return whether a mask's header shows that its pixels are class indices.

    Raises:
        UserError: if the header has class names, and they differ from the dataset's.
    """
    if path.suffix.lower() in TIFF_SUFFIXES:
        tags = Raster(path).tags
        is_greyscale = False
    else:
        try:
            with Image.open(path) as image:
                tags = image.info
                is_greyscale = image.mode in ("L", "I;16")
        except (Image.DecompressionBombError, OSError):  # The mask reader reports these errors.
            return False
    class_names = list(decode_classes_tag(tags))
    if class_names:
        require_same_classes(class_names, evaluator.label_space.names, path)
        return True
    # A greyscale mask of two classes may store the foreground as 255.
    return is_greyscale and len(evaluator.label_space) > 2
