"""Fitting a run to its time budget, by re-estimating ``SOLVER.MAX_ITER`` from the elapsed time."""

import math
import time
from bisect import bisect_left
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from detectron2.config import CfgNode
from detectron2.evaluation import inference_context
from detectron2.utils import comm

from ..config.nodes import copy_config, flatten_config
from ..data import load_records, read_labels, read_record_image
from ..inference.predictor import Predictor
from ..solver.lr_scheduler import compute_schedule_position

# Validations or subset evaluations in a run.
EVALUATION_COUNT = 8
# These run at the learning rate of iteration 0, since the length of the warmup depends on them.
INITIAL_ITERATIONS = 3
# Fractions of the budget.
_FINAL_VALIDATION_FRACTION = 0.05
_PERIODIC_EVALUATION_FRACTION = 0.004
_MIN_TRAINING_FRACTION = 0.25
# A new estimate must differ by this fraction of the remaining iterations.
_MIN_REVISION = 0.04
# To write the last checkpoints, the plots and the report, and to exit.
_SHUTDOWN_SECONDS = 4.0
_CHECKPOINT_INTERVAL_SECONDS = 300
_MIN_SUBSET_CROPS = 4
MAX_SUBSET_CROPS = 64
_TIMED_CROP_SIZE = 384
# A forward pass, as a fraction of a training iteration.
_FORWARD_FRACTION = 0.5


@dataclass(frozen=True)
class TimeBudget:
    """The wall-clock time of a whole run.

    Attributes:
        minutes: the total.
        start_time: by `time.time`. For a resumed run, as if it had not been interrupted.
    """

    minutes: float
    start_time: float

    @property
    def seconds(self) -> float:
        return 60 * self.minutes

    def get_elapsed_seconds(self) -> float:
        return time.time() - self.start_time


@dataclass
class EvaluationSeconds:
    """Durations, estimated at first and then measured. 0 while unknown."""

    validation: float = 0.0
    subset_evaluation: float = 0.0
    final_only: float = 0.0  # the full validation after one at ``TEST.PERIODIC_SCALES``


class Timings(NamedTuple):
    iteration_seconds: float
    image_seconds: float  # to validate an average image, divided among the ranks
    image_count: int  # in the validation


class InitialSchedule(NamedTuple):
    overrides: dict[str, Any]
    rationale: list[str]
    evaluation_seconds: EvaluationSeconds
    deadline: float  # in elapsed seconds; after the budget if the startup has used most of it


def get_provisional_overrides(cfg: CfgNode, explicit_keys: Collection[str]) -> dict[str, Any]:
    """Return the keys for the `INITIAL_ITERATIONS`, whose learning rate no estimate changes.

    Args:
        cfg: the run's config.
        explicit_keys: those that the user has set.
    """
    max_iter = max(cfg.SOLVER.MAX_ITER, INITIAL_ITERATIONS + 1)
    overrides = {
        "SOLVER.MAX_ITER": max_iter,
        "SOLVER.MAX_ITER_ESTIMATES": [[INITIAL_ITERATIONS, max_iter]],
    }
    if "SOLVER.WARMUP_ITERS" not in explicit_keys:
        overrides["SOLVER.WARMUP_ITERS"] = 1
    return overrides


def plan_schedule(
    cfg: CfgNode,
    explicit_keys: Collection[str],
    budget_seconds: float,
    elapsed_seconds: float,
    timings: Timings,
) -> InitialSchedule:
    """Make the first estimate, and choose the warmup and the periods that stay fixed after it.

    Args:
        cfg: with `get_provisional_overrides` applied.
        explicit_keys: those that the user has set, which are kept.
        budget_seconds, elapsed_seconds: the total time, and the part that is used.
        timings: measured after the `INITIAL_ITERATIONS`.
    """
    explicit = {key: x for key, x in flatten_config(cfg).items() if key in explicit_keys}
    iteration_seconds, image_seconds, image_count = timings
    overrides = dict(explicit)

    affordable_count = int(_FINAL_VALIDATION_FRACTION * budget_seconds / max(image_seconds, 1e-9))
    max_image_count = overrides.setdefault(
        "TEST.MOST_IMAGES", 0 if affordable_count >= image_count else max(affordable_count, 1)
    )
    validation_seconds = image_seconds * min(max_image_count or image_count, image_count)

    periodic_seconds = _PERIODIC_EVALUATION_FRACTION * budget_seconds
    is_validation_cheap = image_seconds * image_count <= 2 * periodic_seconds
    validates_periodically = explicit.get("TEST.EVAL_PERIOD", is_validation_cheap)
    crops_per_rank = cfg.SOLVER.IMS_PER_BATCH / comm.get_world_size()
    crop_seconds = _FORWARD_FRACTION * iteration_seconds / crops_per_rank
    crop_count = int(np.clip(periodic_seconds / crop_seconds, _MIN_SUBSET_CROPS, MAX_SUBSET_CROPS))
    crop_count = overrides.setdefault(
        "TEST.SPOT_WINDOWS", 0 if validates_periodically else crop_count
    )
    evaluation_seconds = EvaluationSeconds(validation_seconds, crop_count * crop_seconds)

    final_seconds = validation_seconds + _SHUTDOWN_SECONDS
    min_deadline = elapsed_seconds + _MIN_TRAINING_FRACTION * budget_seconds + final_seconds
    deadline = max(budget_seconds, min_deadline)
    rough_count = max((deadline - elapsed_seconds - final_seconds) / iteration_seconds, 1)
    period = math.ceil((INITIAL_ITERATIONS + rough_count) / EVALUATION_COUNT)
    period = overrides.setdefault("TEST.EVAL_PERIOD", period if validates_periodically else 0)
    if period and cfg.TEST.PERIODIC_SCALES:
        evaluation_seconds.final_only = validation_seconds
    max_iter = estimate_max_iter(
        copy_config(cfg, overrides),
        INITIAL_ITERATIONS,
        deadline - elapsed_seconds,
        iteration_seconds,
        evaluation_seconds,
    )
    checkpoint_period = min(_CHECKPOINT_INTERVAL_SECONDS / iteration_seconds, max_iter / 2 + 1)
    overrides.setdefault("SOLVER.CHECKPOINT_PERIOD", max(int(checkpoint_period), 1))
    overrides.setdefault("SOLVER.WARMUP_ITERS", compute_warmup_iterations(max_iter))
    overrides["SOLVER.MAX_ITER"] = max_iter
    overrides["SOLVER.MAX_ITER_ESTIMATES"] = [[INITIAL_ITERATIONS, max_iter]]

    rationale = [
        f"Iterations: as many as fit {budget_seconds / 60:g} minutes; the first estimate is "
        f"{max_iter}. Startup took {elapsed_seconds:.0f} s, an iteration takes "
        f"{iteration_seconds:.2g} s, and a validation {validation_seconds:.0f} s."
    ]
    if deadline > budget_seconds:
        rationale.append(
            f"The run will take about {deadline / 60:.1f} minutes, since training gets at least "
            f"{_MIN_TRAINING_FRACTION:.0%} of the budget."
        )
    if 0 < max_image_count < image_count:
        rationale.append(
            f"Validation: on {max_image_count} of the {image_count} images, since all would take "
            f"{image_seconds * image_count:.0f} s. `afa-d2 score` scores them all."
        )
    return InitialSchedule(overrides, rationale, evaluation_seconds, deadline)


def revise_schedule(cfg: CfgNode, iteration: int, max_iter: int) -> dict[str, Any]:
    """Return the keys that spread the rest of the schedule up to ``max_iter``.

    Args:
        cfg: the current config.
        iteration: the number of completed iterations.
        max_iter: the new estimate. If it is close to the current one, the result is empty.
    """
    if abs(max_iter - cfg.SOLVER.MAX_ITER) <= _MIN_REVISION * (cfg.SOLVER.MAX_ITER - iteration):
        return {}
    estimates = [*cfg.SOLVER.MAX_ITER_ESTIMATES, [iteration, max_iter]]
    return {"SOLVER.MAX_ITER": max_iter, "SOLVER.MAX_ITER_ESTIMATES": estimates}


def estimate_max_iter(
    cfg: CfgNode,
    iteration: int,
    remaining_seconds: float,
    iteration_seconds: float,
    evaluation_seconds: EvaluationSeconds,
) -> int:
    """Return the ``SOLVER.MAX_ITER``, above ``iteration``, at which the run ends on time.

    Args:
        remaining_seconds: until the deadline.
        cfg, iteration, iteration_seconds, evaluation_seconds: as for `estimate_remaining_seconds`.
    """

    def estimate_seconds(max_iter: int) -> float:
        return estimate_remaining_seconds(
            cfg, iteration, max_iter, iteration_seconds, evaluation_seconds
        )

    upper_bound = iteration + max(math.ceil(remaining_seconds / iteration_seconds), 0) + 1
    target_seconds = remaining_seconds - _SHUTDOWN_SECONDS - iteration_seconds / 2
    return bisect_left(range(upper_bound), target_seconds, iteration + 1, key=estimate_seconds)


def estimate_remaining_seconds(
    cfg: CfgNode,
    iteration: int,
    max_iter: int,
    iteration_seconds: float,
    evaluation_seconds: EvaluationSeconds,
) -> float:
    """Return the time for the remaining iterations and evaluations.

    Args:
        cfg: defines the evaluation periods.
        iteration: the number of completed iterations. An evaluation that is due now is included.
        max_iter: the total number of iterations.
        iteration_seconds, evaluation_seconds: the duration of each.
    """
    period = cfg.TEST.EVAL_PERIOD
    validation_count = 1
    if period:
        validation_count += (max_iter - 1) // period - (iteration - 1) // period
    subset_evaluation_count = EVALUATION_COUNT - count_subset_evaluations(cfg, iteration - 1)
    iteration_count = float(max_iter - iteration)
    if cfg.TEST.PRECISE_BN.ENABLED:
        iteration_count += _FORWARD_FRACTION * cfg.TEST.PRECISE_BN.NUM_ITER
    return (
        iteration_count * iteration_seconds
        + validation_count * evaluation_seconds.validation
        + subset_evaluation_count * evaluation_seconds.subset_evaluation
        + evaluation_seconds.final_only
    )


def count_subset_evaluations(cfg: CfgNode, iteration: int) -> int:
    """Return how many of the `EVALUATION_COUNT` equal parts of the schedule are complete.

    Args:
        cfg: defines the schedule.
        iteration: the number of completed iterations.
    """
    position, length = compute_schedule_position(cfg, iteration)
    return int(EVALUATION_COUNT * position // length)


def compute_warmup_iterations(max_iter: int) -> int:
    return min(max(max_iter // 16, 8), 500, max_iter // 2)


def measure_image_seconds(cfg: CfgNode, model: Any, mean_pixel_count: float) -> float:
    """Estimate the validation time per image, over all ranks, from one prediction.

    Args:
        cfg: with at least one dataset in ``DATASETS.TEST``.
        model: stays as it is.
        mean_pixel_count: of the validation images.
    """
    record = load_records(cfg.DATASETS.TEST[0])[0]
    predictor = Predictor(copy_config(cfg, {"TEST.FLIP": False}), model, record["label_space"])
    start = time.perf_counter()
    image = read_record_image(record, predictor.ranges)
    read_labels(record)
    read_seconds = (time.perf_counter() - start) * mean_pixel_count / math.prod(image.shape[:2])

    pass_count = 2.0 if cfg.TEST.FLIP else 1.0
    if not cfg.INPUT.MIN_SIZE_TEST:  # the time is proportional to the area
        image = image[:_TIMED_CROP_SIZE, :_TIMED_CROP_SIZE]
        pass_count *= mean_pixel_count / math.prod(image.shape[:2])
    with inference_context(predictor.model):
        if predictor.model.device.type != "cpu":  # where a first call is many times as slow
            list(predictor.stream([(0, image)]))
        start = time.perf_counter()
        list(predictor.stream([(0, image)]))
        predict_seconds = pass_count * (time.perf_counter() - start)
    return float(read_seconds + predict_seconds) / comm.get_world_size()
