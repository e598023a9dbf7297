"""Validation and subset evaluation during training."""

import copy
import logging
import math
import time
from collections.abc import Callable
from typing import Any

from detectron2.config import CfgNode
from detectron2.evaluation import inference_context
from detectron2.utils.events import get_event_storage
from torch import nn

from ...checkpoint.format import Checkpoint
from ...checkpoint.loading import load_weights_strict
from ...config.nodes import copy_config, flatten_config
from ...data import load_records
from ...evaluation import SegmentationEvaluator
from ...evaluation.evaluator import Metrics
from ...evaluation.subset import SubsetEvaluator
from ...inference.predictor import Predictor
from ...utils.constants import BEST_CHECKPOINT
from ...utils.dataset_names import get_display_name
from ...utils.distributed import run_on_main_process
from ...utils.file_io import compute_digest
from ..state import TrainingState
from ..validation import OutputPolicy, validate
from .base import LateHook

logger = logging.getLogger(__name__)

# The key of the subset evaluation's metric in metrics.json.
SUBSET_METRIC_KEY = "spot_check"
# Scores are comparable only for equal values of these. Checkpoints store their digest.
_METHOD_KEYS = ("TEST.SCALES", "TEST.FLIP", "TEST.SEGFIX", "TEST.TILE_SIZE", "INPUT.MIN_SIZE_TEST")


class EvalHook(LateHook):
    """Validates the model, and keeps the best checkpoint among comparable scores."""

    def __init__(
        self,
        state: TrainingState,
        build_evaluators: Callable[[CfgNode], dict[str, Any]],
        best_checkpoint: Checkpoint | None,
    ) -> None:
        """
        Args:
            state: the run's.
            build_evaluators: returns a config's evaluators, by dataset name.
            best_checkpoint: that of the resumed run, if any.
        """
        super().__init__(state)
        self._build_evaluators = build_evaluators
        self._best_checkpoint = best_checkpoint
        self._best_score = -math.inf

    def before_train(self) -> None:
        with self.state.stop_request.exit_immediately():
            if self._best_checkpoint:
                self._best_score = self._get_comparable_score(self._best_checkpoint)
                self._best_checkpoint = None
        self.after_step()  # a checkpoint precedes its validation, which may have been interrupted

    def after_step(self) -> None:
        state = self.state
        if not state.is_validation_due:
            return
        periodic_cfg = self._get_periodic_config()
        is_reduced = periodic_cfg is not state.cfg
        start = time.perf_counter()
        with state.stop_request.exit_immediately():
            results = self._validate(periodic_cfg, state.model, saves_files=not is_reduced)
            state.evaluation_seconds.validation = time.perf_counter() - start
            for name, metrics in results.items():
                scalars = {f"{name}/{key}": x for key, x in metrics.items() if not math.isnan(x)}
                get_event_storage().put_scalars(**scalars, smoothing_hint=False)
            run_on_main_process(lambda: self._save_if_best(results))
            if is_reduced and state.is_complete:
                results = self._validate(state.cfg, state.model, saves_files=True)
        state.total_evaluation_seconds += time.perf_counter() - start
        state.results = results
        score = self._get_score(results)
        state.metric_text = "" if math.isnan(score) else f"{state.primary_metric} {score:.4g}"

    def _get_periodic_config(self) -> CfgNode:
        cfg = self.state.cfg
        if not (cfg.TEST.PERIODIC_SCALES and cfg.TEST.EVAL_PERIOD):
            return cfg
        return copy_config(
            cfg, {"TEST.SCALES": cfg.TEST.PERIODIC_SCALES, "TEST.FLIP": False, "TEST.SEGFIX": False}
        )

    def _validate(self, cfg: CfgNode, model: nn.Module, saves_files: bool) -> dict[str, Metrics]:
        state = self.state
        state.evaluators = self._build_evaluators(cfg)
        output_policy = OutputPolicy("training", state.directory.overwrite, owners=("train",))
        return validate(
            Predictor(cfg, model, state.label_space),
            state.evaluators,
            output_policy=output_policy if saves_files else None,
            storage=get_event_storage(),
            max_image_count=cfg.TEST.MOST_IMAGES,
        )

    def _get_score(self, results: dict[str, Metrics]) -> float:
        return next(iter(results.values()), {}).get(self.state.primary_metric, math.nan)

    def _compute_method_digest(self) -> str:
        cfg = self._get_periodic_config()
        digests = self.state.dataset_digests
        parts: list[Any] = [digests.get(get_display_name(name)) for name in cfg.DATASETS.TEST[:1]]
        parts += map(flatten_config(cfg).get, _METHOD_KEYS)
        if cfg.TEST.MOST_IMAGES:
            parts.append(cfg.TEST.MOST_IMAGES)
        return compute_digest(parts)

    def _save_if_best(self, results: dict[str, Metrics]) -> None:
        state = self.state
        score = self._get_score(results)
        if score > self._best_score:
            self._best_score = score
            state.save_checkpoint(
                BEST_CHECKPOINT,
                score=score,
                metric=state.primary_metric,
                method=self._compute_method_digest(),
                updates=state.iteration,
            )
            logger.info(
                "Saved %s: %s %.4f is the best so far.",
                BEST_CHECKPOINT,
                state.primary_metric,
                score,
            )

    def _get_comparable_score(self, checkpoint: Checkpoint) -> float:
        expected = {"method": self._compute_method_digest(), "metric": self.state.primary_metric}
        if all(checkpoint.content.get(key, value) == value for key, value in expected.items()):
            return checkpoint.content["score"]
        logger.info("The validation has changed, so %s is scored again.", checkpoint.path)
        model = copy.deepcopy(self.state.model)
        load_weights_strict(model, checkpoint)
        score = self._get_score(self._validate(self._get_periodic_config(), model, False))
        return math.inf if math.isnan(score) else score  # without a score, nothing replaces it


class SubsetEvalHook(LateHook):
    """Scores ``TEST.SPOT_WINDOWS`` fixed crops, eight times in a run. It selects no checkpoint."""

    _subset: SubsetEvaluator | None = None

    def after_step(self) -> None:
        state = self.state
        dataset_name, evaluator = state.primary_evaluator
        if not (state.is_subset_evaluation_due and isinstance(evaluator, SegmentationEvaluator)):
            return
        start = time.perf_counter()
        if self._subset is None:
            records = load_records(dataset_name)
            self._subset = SubsetEvaluator(state.cfg, records, state.cfg.TEST.SPOT_WINDOWS)
        prediction_start = time.perf_counter()
        with inference_context(state.model):
            score = evaluator.compute_primary_metric(
                self._subset.compute_confusion_matrix(state.model)
            )
        state.evaluation_seconds.subset_evaluation = time.perf_counter() - prediction_start
        state.total_evaluation_seconds += time.perf_counter() - start
        get_event_storage().put_scalar(SUBSET_METRIC_KEY, score, smoothing_hint=False)
        state.metric_text = f"{evaluator.primary_metric} about {score:.1f}"
        logger.info(
            "Subset evaluation after %d iterations: %s %.1f on %d crops.",
            state.iteration,
            evaluator.primary_metric,
            score,
            len(self._subset.crops),
        )
