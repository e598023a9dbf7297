"""Keeping a run within its time budget."""

import logging
from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict
from typing import Any

from detectron2.engine import HookBase

from ...autoconfig.time_budget import (
    INITIAL_ITERATIONS,
    EvaluationSeconds,
    TimeBudget,
    Timings,
    estimate_max_iter,
    measure_image_seconds,
    plan_schedule,
    revise_schedule,
)
from ...utils.distributed import run_on_main_process
from ..state import TrainingState

logger = logging.getLogger(__name__)

# The iteration time is averaged over the latest part of the budget of this size.
_WINDOW_FRACTION = 0.06


class TimeBudgetHook(HookBase):
    """After each iteration, fits the rest of the schedule to the rest of the time.

    The learning rate thus follows the elapsed fraction of the training time. Rank 0's clock decides
    for all ranks, and each decision is recorded in ``SOLVER.MAX_ITER_ESTIMATES``.
    """

    def __init__(
        self,
        state: TrainingState,
        budget: TimeBudget,
        explicit_keys: Collection[str],
        validation_pixel_counts: Collection[float],
        update_schedule: Callable[[Mapping[str, Any]], None],
    ) -> None:
        """
        Args:
            state: the run's.
            budget: `load_state_dict` replaces it with the rest of a resumed run's.
            explicit_keys: those that the user has set, which are kept.
            validation_pixel_counts: of each validation image.
            update_schedule: applies config overrides, and rebuilds the scheduler.
        """
        self.state = state
        self._budget = budget
        self._explicit_keys = explicit_keys
        self._validation_pixel_counts = validation_pixel_counts
        self._update_schedule = update_schedule
        self._deadline = budget.seconds
        # The training clock at the start, and after each iteration in the averaging window.
        self._timestamps: deque[float] = deque()
        self._step_count = 0

    def before_step(self) -> None:
        if not self._timestamps:
            self._timestamps.append(self._read_training_clock())

    def after_step(self) -> None:
        state = self.state
        iteration_seconds = self._measure_iteration_seconds()
        if state.iteration == INITIAL_ITERATIONS:
            self._plan_schedule(iteration_seconds)
        elif self._step_count > INITIAL_ITERATIONS and not state.is_complete:
            overrides = run_on_main_process(lambda: self._revise_schedule(iteration_seconds))
            if overrides:
                self._update_schedule(overrides)

    def state_dict(self) -> dict[str, Any]:
        return {
            "minutes": float(self._budget.minutes),
            "elapsed_seconds": self._budget.get_elapsed_seconds(),
            "deadline": float(self._deadline),
            "evaluation_seconds": asdict(self.state.evaluation_seconds),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        start_time = self._budget.start_time - state_dict["elapsed_seconds"]
        self._budget = TimeBudget(state_dict["minutes"], start_time)
        self._deadline = state_dict["deadline"]
        self.state.evaluation_seconds = EvaluationSeconds(**state_dict["evaluation_seconds"])
        logger.info(
            "The run has used %.1f of its %g minutes.",
            self._budget.get_elapsed_seconds() / 60,
            self._budget.minutes,
        )

    def _read_training_clock(self) -> float:
        return self._budget.get_elapsed_seconds() - self.state.total_evaluation_seconds

    def _measure_iteration_seconds(self) -> float:
        """Return the recent mean, with data loading, logging and checkpointing."""
        timestamps = self._timestamps
        timestamps.append(self._read_training_clock())
        self._step_count += 1
        if self._step_count == 2:  # the first iteration allocates memory and selects kernels
            timestamps.popleft()
        window_start = timestamps[-1] - _WINDOW_FRACTION * self._budget.seconds
        while len(timestamps) > INITIAL_ITERATIONS and timestamps[1] < window_start:
            timestamps.popleft()
        return max((timestamps[-1] - timestamps[0]) / (len(timestamps) - 1), 1e-6)

    def _plan_schedule(self, iteration_seconds: float) -> None:
        state = self.state
        start = self._budget.get_elapsed_seconds()
        image_count = len(self._validation_pixel_counts)
        image_seconds = 0.0
        if image_count:
            mean_pixel_count = sum(self._validation_pixel_counts) / image_count
            image_seconds = measure_image_seconds(state.cfg, state.model, mean_pixel_count)
        elapsed_seconds = self._budget.get_elapsed_seconds()
        state.total_evaluation_seconds += elapsed_seconds - start
        timings = Timings(iteration_seconds, image_seconds, image_count)
        schedule = run_on_main_process(
            lambda: plan_schedule(
                state.cfg, self._explicit_keys, self._budget.seconds, elapsed_seconds, timings
            )
        )
        self._deadline = schedule.deadline
        state.evaluation_seconds = schedule.evaluation_seconds
        state.rationale += schedule.rationale
        for line in schedule.rationale:
            logger.info("%s", line)
        self._update_schedule(schedule.overrides)
        run_on_main_process(state.save_settings)

    def _revise_schedule(self, iteration_seconds: float) -> dict[str, Any]:
        state = self.state
        remaining_seconds = self._deadline - self._budget.get_elapsed_seconds()
        max_iter = estimate_max_iter(
            state.cfg,
            state.iteration,
            remaining_seconds,
            iteration_seconds,
            state.evaluation_seconds,
        )
        return revise_schedule(state.cfg, state.iteration, max_iter)
