"""The settings that ``scores.json`` records, and archiving of the results of other settings."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..data import Record, load_records
from ..data.disk_cache import compute_records_digest
from ..inference.predictor import Predictor
from ..utils.dataset_names import get_display_name
from ..utils.file_io import OutputDirectory, compute_digest, read_text
from ..utils.sequences import subsample_evenly
from .evaluator import SCORES_FILE, Evaluator

logger = logging.getLogger(__name__)

Settings = dict[str, Any]

PREVIOUS_DIRECTORY = "previous"
# The config keys that affect a prediction. An exported model has only some of them.
_RECORDED_KEYS = {
    "TEST": ("SCALES", "FLIP", "TILE_SIZE"),
    "INPUT": ("MIN_SIZE_TEST", "MAX_SIZE_TEST", "FIT", "FORMAT", "RANGES"),
    "MODEL": ("PRECISION", "DEVICE", "RUNTIME", "PIXEL_MEAN", "PIXEL_STD"),
}
# Some keys of these nodes, such as SCALE_FUSION.NAME, can change while the weights stay the same.
_ARCHITECTURE_NODES = ("ACTIVATION", "BACKBONE", "NECK", "SEM_SEG_HEAD", "SCALE_FUSION")


def describe_evaluation(
    predictor: Predictor, evaluator: Evaluator, max_image_count: int = 0
) -> Settings:
    """Return every setting that the metrics depend on, as JSON data. Every rank must call this.

    Args:
        predictor: the evaluated model.
        evaluator: provides the dataset and the refinement.
        max_image_count: the size of the evaluated subset, or 0 for all images.
    """
    records = subsample_evenly(list(evaluator.records.values()), max_image_count)
    settings = _describe_predictor(predictor) | describe_data(evaluator, records)
    settings["TEST.SEGFIX"] = evaluator.refine is not None
    if predictor.ensemble_member:
        ensemble_dataset = predictor.cfg.TEST.PARTNER_DATASET
        settings["partner"] = _describe_predictor(predictor.ensemble_member) | {
            "dataset": get_display_name(ensemble_dataset),
            "data_digest": compute_records_digest(load_records(ensemble_dataset)),
        }
    return settings


def describe_data(evaluator: Evaluator, records: Sequence[Record]) -> Settings:
    """Return the settings that do not depend on the source of the predictions.

    Args:
        evaluator: provides the dataset's name.
        records: the evaluated records.
    """
    return {
        "dataset": evaluator.title,
        "data_digest": compute_records_digest(records),
        "evaluator": type(evaluator).__name__,
    }


def compute_settings_digest(settings: Mapping[str, Any]) -> str:
    """Hash ``settings`` independently of key order and types: (1, 2) hashes as [1.0, 2.0]."""
    serialized = json.dumps(settings, sort_keys=True)
    normalized = json.loads(serialized, parse_int=float)
    return compute_digest([normalized])


@contextmanager
def save_results(
    evaluator: Evaluator, outputs: OutputDirectory, settings: Settings
) -> Iterator[None]:
    """Make an evaluator write its results to an output directory, within this context.

    The latest result is always at the top level of the directory. An existing result with other
    settings is first archived in ``previous/<digest of its settings>/``. On success, an archived
    result with the current settings is removed.

    Args:
        evaluator: is evaluated inside the context.
        outputs: the directory that the user specified.
        settings: recorded in ``scores.json``.
    """
    evaluator.save_to(outputs)
    evaluator.settings = settings
    digest = compute_settings_digest(settings)
    scores_path = outputs.directory / SCORES_FILE
    if not outputs.overwrite and scores_path.exists():
        previous_result = json.loads(read_text(scores_path))
        # A file that records no settings is identified by its metrics.
        previous_settings = previous_result.get("settings", previous_result)
        previous_digest = compute_settings_digest(previous_settings)
        if previous_digest != digest:
            _archive_results(evaluator.files(), outputs, Path(PREVIOUS_DIRECTORY, previous_digest))
    yield
    _remove_archive(evaluator.files(), outputs, Path(PREVIOUS_DIRECTORY, digest))


def _archive_results(
    file_names: Sequence[str], outputs: OutputDirectory, subdirectory: Path
) -> None:
    for file_name in file_names:
        source_path = outputs.directory / file_name
        if source_path.exists():
            outputs.write(subdirectory / file_name, source_path.read_bytes())
    logger.info("The results of other settings are kept in %s.", outputs.directory / subdirectory)


def _remove_archive(
    file_names: Sequence[str], outputs: OutputDirectory, subdirectory: Path
) -> None:
    for file_name in file_names:
        relative_path = subdirectory / file_name
        if outputs.get_sources(relative_path):
            outputs.remove(relative_path)
            with suppress(OSError):  # The directory is not empty yet.
                (outputs.directory / relative_path).parent.rmdir()
    with suppress(OSError):
        (outputs.directory / subdirectory).rmdir()


def _describe_predictor(predictor: Predictor) -> Settings:
    cfg = predictor.cfg
    settings = {
        f"{node}.{key}": cfg[node][key]
        for node, keys in _RECORDED_KEYS.items()
        for key in keys
        if key in cfg[node]
    }
    if "MODEL.DEVICE" in settings:  # Only the device type is recorded, without its index.
        settings["MODEL.DEVICE"] = settings["MODEL.DEVICE"].partition(":")[0]
    architecture = {node: cfg.MODEL.get(node) for node in _ARCHITECTURE_NODES}
    settings["architecture_digest"] = compute_settings_digest(architecture)
    settings["weights_digest"] = predictor.backend.compute_digest()
    return settings
