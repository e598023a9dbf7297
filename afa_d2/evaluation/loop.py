"""The evaluation loop, which runs a predictor on a dataset and feeds an evaluator."""

import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from ..data import Record, load_records, read_record_image
from ..inference.ensemble import append_ensemble_image, match_ensemble_files
from ..inference.predictor import Predictor
from ..inference.results import Result
from ..utils.dataset_names import get_display_name
from ..utils.distributed import comm
from ..utils.prefetch import prefetch_map
from ..utils.sequences import subsample_evenly
from .evaluator import Evaluator, Metrics

logger = logging.getLogger(__name__)

_MAX_VISUALIZED_SAMPLES = 4
_MAX_READER_THREADS = 4
_LOG_PERIOD_SECONDS = 30


def evaluate_dataset(
    predictor: Predictor,
    dataset_name: str,
    evaluator: Evaluator,
    max_image_count: int = 0,
    visualize_sample: Callable[[int, Result], None] | None = None,
) -> Metrics:
    """Evaluate a predictor on a dataset. Every rank must call this.

    Args:
        predictor: the model to evaluate.
        dataset_name: the name of a registered dataset.
        evaluator: is reset, and then receives every prediction.
        max_image_count: the size of an evenly spaced subset to evaluate, or 0 for all images.
        visualize_sample: is called with a sample index and a result, for up to four evenly spaced
            images of each rank.

    Returns:
        The metrics on the main process, and an empty dict on the other ranks.
    """
    records = get_rank_records(dataset_name, max_image_count)
    sample_stride = max(len(records) // _MAX_VISUALIZED_SAMPLES, 1)
    last_log_time = time.monotonic()
    evaluator.reset()
    results = predictor.stream(iterate_images(predictor, records))
    for image_index, (record, result) in enumerate(results):
        prediction = result.labels if result.boundary is None else result.boundary
        evaluator.process_one(record, prediction)
        sample_index, remainder = divmod(image_index, sample_stride)
        if visualize_sample and remainder == 0 and sample_index < _MAX_VISUALIZED_SAMPLES:
            visualize_sample(sample_index, result)
        if time.monotonic() > last_log_time + _LOG_PERIOD_SECONDS:
            display_name = get_display_name(dataset_name)
            logger.info("%s: %d of %d images.", display_name, image_index + 1, len(records))
            last_log_time = time.monotonic()
    metrics_by_task = evaluator.evaluate() or {}
    return metrics_by_task.get(evaluator.task, {})


def get_rank_records(dataset_name: str, max_image_count: int) -> list[Record]:
    """Return this rank's shard of a dataset's records.

    Args:
        dataset_name: the name of a registered dataset.
        max_image_count: the size of an evenly spaced subset to shard, or 0 for all records.
    """
    records = subsample_evenly(load_records(dataset_name), max_image_count)
    return records[comm.get_rank() :: comm.get_world_size()]


def iterate_images(
    predictor: Predictor, records: list[Record]
) -> Iterator[tuple[Record, np.ndarray]]:
    """Yield each record with its (H, W, C) image, which is read in a background thread.

    Args:
        predictor: determines the value ranges. If it is an ensemble, the matching image of
            ``TEST.PARTNER_DATASET`` is appended to each image.
        records: the images to read, in order.
    """
    ensemble_paths: dict[str, Path] = {}
    if predictor.ensemble_member:
        ensemble_dataset = predictor.cfg.TEST.PARTNER_DATASET
        candidate_paths = (Path(record["file_name"]) for record in load_records(ensemble_dataset))
        file_names = [record["file_name"] for record in records]
        ensemble_paths = match_ensemble_files(file_names, candidate_paths, ensemble_dataset)

    def read_input(record: Record) -> tuple[Record, np.ndarray]:
        image = read_record_image(record, predictor.ranges)
        ensemble_path = ensemble_paths.get(record["file_name"])
        return record, append_ensemble_image(image, ensemble_path, predictor)

    thread_count = min(predictor.cfg.DATALOADER.NUM_WORKERS, _MAX_READER_THREADS)
    return prefetch_map(read_input, records, thread_count)
