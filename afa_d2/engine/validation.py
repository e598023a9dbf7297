"""Running a predictor over datasets, and deciding where the results are saved."""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from detectron2.utils.events import EventStorage

from ..checkpoint.loading import load_model, read_trained_checkpoint
from ..evaluation import Evaluator
from ..evaluation.evaluator import Metrics
from ..evaluation.loop import evaluate_dataset, get_rank_records, iterate_images
from ..evaluation.provenance import compute_settings_digest, describe_evaluation
from ..inference.predictor import Predictor
from ..inference.results import Result
from ..utils.dataset_names import get_display_name
from ..utils.distributed import run_on_main_process
from ..utils.errors import UserError
from ..utils.file_io import OutputDirectory, find_free_name
from ..visualization.drawing import downsample

logger = logging.getLogger(__name__)

_SAMPLE_IMAGE_SIZE = 768


class OutputPolicy(NamedTuple):
    """Results are saved in ``OUTPUT_DIR/inference/<dataset>``.

    Attributes:
        suffix: if those of other weights or settings are there, ``<dataset>_<suffix>`` is used.
        overwrite: replace those instead.
        owners: further owners whose files may be replaced.
    """

    suffix: str
    overwrite: bool = False
    owners: tuple[str, ...] = ()


def validate(
    predictor: Predictor,
    evaluators: Mapping[str, Any],
    output_policy: OutputPolicy | None = None,
    storage: EventStorage | None = None,
    max_image_count: int = 0,
) -> dict[str, Metrics]:
    """Return each dataset's metrics, on rank 0. Every rank calls this.

    Args:
        predictor: the model under test.
        evaluators: an `Evaluator` or a Detectron2 `DatasetEvaluator`, by dataset name.
        output_policy: None saves nothing.
        storage: receives sample predictions.
        max_image_count: for each dataset. 0 means all.
    """
    results = {}
    for name, evaluator in evaluators.items():
        if not isinstance(evaluator, Evaluator):
            metrics = _run_detectron2_evaluator(predictor, name, evaluator, max_image_count)
        else:
            if output_policy:
                evaluator.settings = describe_evaluation(predictor, evaluator, max_image_count)
                evaluator.outputs = _select_directory(predictor.cfg, evaluator, output_policy)
            log_sample = partial(_log_sample, storage, name)
            metrics = evaluate_dataset(predictor, name, evaluator, max_image_count, log_sample)
            if output_policy:
                logger.info("The results are in %s.", evaluator.output_dir)
        if metrics:
            results[get_display_name(name)] = metrics
    return results


def load_ensemble_member(cfg: CfgNode) -> Predictor:
    """Load ``TEST.PARTNER_WEIGHTS``, with the scales, the flip and the device of ``cfg``."""
    if not cfg.TEST.PARTNER_DATASET:
        raise UserError("TEST.PARTNER_WEIGHTS needs TEST.PARTNER_DATASET, for its images.")
    checkpoint = read_trained_checkpoint(cfg.TEST.PARTNER_WEIGHTS)
    opts = ["TEST.SCALES", cfg.TEST.SCALES, "TEST.FLIP", cfg.TEST.FLIP]
    opts += ["MODEL.DEVICE", cfg.MODEL.DEVICE, "MODEL.PRECISION", cfg.MODEL.PRECISION]
    member_cfg = checkpoint.config(opts)
    return Predictor(member_cfg, load_model(member_cfg, checkpoint), checkpoint.label_space)


def _log_sample(
    storage: EventStorage | None, dataset_name: str, index: int, result: Result
) -> None:
    if storage and comm.is_main_process():
        image = downsample(result.image, _SAMPLE_IMAGE_SIZE)
        pair = np.hstack([image, result.draw_preview(_SAMPLE_IMAGE_SIZE, "none")])
        storage.put_image(
            f"{get_display_name(dataset_name)}/sample_{index}", pair.transpose(2, 0, 1)
        )


def _run_detectron2_evaluator(
    predictor: Predictor, dataset_name: str, evaluator: Any, max_image_count: int
) -> Metrics:
    evaluator.reset()
    records = get_rank_records(dataset_name, max_image_count)
    for record, image in iterate_images(predictor, records):
        inputs = record | {"height": image.shape[0], "width": image.shape[1]}
        evaluator.process([inputs], [{predictor.task: _predict_dense_output(predictor, image)}])
    return (evaluator.evaluate() or {}).get(predictor.task, {})


def _predict_dense_output(predictor: Predictor, image: np.ndarray) -> torch.Tensor:
    """Return (K, H, W) logits, or (H, W) boundary probabilities."""
    output = None
    for (rows, columns), logits in predictor.predict_tiles(image):
        tile = logits.upsample()
        if output is None:
            output = tile.new_empty(len(tile), *image.shape[:2])
        output[:, rows, columns] = tile
    assert output is not None
    return output[0] if predictor.task == "boundary" else output


def _select_directory(cfg: CfgNode, evaluator: Evaluator, policy: OutputPolicy) -> OutputDirectory:
    owners = [compute_settings_digest(evaluator.settings), *policy.owners]

    def open_directory(name: str) -> OutputDirectory:
        path = Path(cfg.OUTPUT_DIR, "inference", name)
        return OutputDirectory(path, *owners, overwrite=policy.overwrite)

    def is_free(name: str) -> bool:
        return all(map(open_directory(name).is_writable, evaluator.files()))

    dataset = get_display_name(evaluator.dataset_name)
    candidates = dataset, f"{dataset}_{policy.suffix}"
    return open_directory(run_on_main_process(lambda: find_free_name(is_free, *candidates)))
