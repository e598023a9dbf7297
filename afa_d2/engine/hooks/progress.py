"""The progress bar, the ETA and the metric writers."""

import datetime
import time
from collections.abc import Sequence

from detectron2.engine import HookBase, default_writers
from detectron2.utils import comm
from detectron2.utils.events import (
    CommonMetricPrinter,
    EventStorage,
    EventWriter,
    get_event_storage,
)
from tqdm import tqdm

from ...autoconfig.time_budget import estimate_remaining_seconds
from ..state import TrainingState
from .base import LateHook

_ETA_KEY = "eta_seconds"
_LOG_PERIOD = 20


class ProgressHook(HookBase):
    """Shows a bar on a terminal, and stores an ETA that includes the remaining evaluations."""

    def __init__(self, state: TrainingState) -> None:
        self.state = state
        self._bar: tqdm | None = None
        self._step_count = 0
        self._total_seconds = 0.0

    def before_train(self) -> None:
        self._bar = tqdm(
            total=self.state.max_iter,
            initial=self.state.iteration,
            bar_format="{percentage:3.0f}%|{bar}| {n}/{total} iterations{postfix}",
            dynamic_ncols=True,
            disable=None if comm.is_main_process() else True,
        )

    def before_step(self) -> None:
        self._step_start = time.perf_counter()

    def after_step(self) -> None:
        state = self.state
        step_seconds = time.perf_counter() - self._step_start
        if self._step_count == 1:  # the first iteration is slower than the others
            self._total_seconds = step_seconds
        self._step_count += 1
        self._total_seconds += step_seconds
        eta_seconds = estimate_remaining_seconds(
            state.cfg,
            state.iteration,
            state.max_iter,
            self._total_seconds / self._step_count,
            state.evaluation_seconds,
        )
        storage = get_event_storage()
        # The last iteration's scalars are written after its validation.
        storage.put_scalar(_ETA_KEY, 0 if state.is_complete else eta_seconds, smoothing_hint=False)
        parts = [f"{_format_duration(eta_seconds)} left"]
        if "total_loss" in storage.latest():
            parts.append(f"loss {storage.history('total_loss').median(_LOG_PERIOD):.3f}")
        assert self._bar is not None
        self._bar.total = state.max_iter
        self._bar.set_postfix_str(", ".join(filter(None, [*parts, state.metric_text])), False)
        self._bar.update()

    def after_train(self) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(self.state.metric_text)
            self._bar.close()


class PeriodicWriter(LateHook):
    """Writes the metrics periodically, and after each evaluation."""

    def __init__(self, state: TrainingState, writers: Sequence[EventWriter]) -> None:
        super().__init__(state)
        self._writers = writers

    def before_train(self) -> None:
        if self.state.is_validation_due:
            self.after_step()

    def after_step(self) -> None:
        state = self.state
        if state.is_validation_due or state.is_subset_evaluation_due or state.is_due(_LOG_PERIOD):
            for writer in self._writers:
                writer.write()

    def after_train(self) -> None:
        for writer in self._writers:
            writer.close()


class _MetricPrinter(CommonMetricPrinter):
    def _get_eta(self, storage: EventStorage) -> str | None:
        """Detectron2's ETA omits the evaluations."""
        if _ETA_KEY in storage.latest():
            return _format_duration(storage.latest()[_ETA_KEY][0])
        return super()._get_eta(storage)


def build_default_writers(output_directory: str) -> list[EventWriter]:
    """Return Detectron2's writers, with the ETA of `ProgressHook` in the log."""
    writers = default_writers(output_directory)
    return [_MetricPrinter() if isinstance(x, CommonMetricPrinter) else x for x in writers]


def _format_duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=int(seconds)))
