"""The HTML report, and the search for label errors. Neither affects the training."""

import json
import logging
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from detectron2.utils import comm
from torch import Tensor

from ...modeling import MultiScaleSegmentor
from ...reporting.html_report import Report, Series
from ...reporting.label_errors import LabelErrorDetector
from ...utils.dataset_names import get_display_name
from ...utils.distributed import run_on_main_process
from ...utils.file_io import find_free_name
from ..run_directory import METRICS_FILE
from ..state import TrainingState
from .base import LateHook
from .evaluation import SUBSET_METRIC_KEY

logger = logging.getLogger(__name__)

# Before this fraction of the schedule, a disagreement with the labels is mostly the model's error.
_MIN_LABEL_ERROR_PROGRESS = 0.5
# Rendering costs more than a subset evaluation, so it follows one at most this often.
_MIN_RENDER_INTERVAL_SECONDS = 45


class ReportHook(LateHook):
    """Rewrites ``report.html`` after evaluations, and checks a directory's masks for errors."""

    def __init__(self, state: TrainingState) -> None:
        super().__init__(state)
        cfg = state.cfg
        self._detector = LabelErrorDetector(
            state.label_space, cfg.MODEL.SEM_SEG_HEAD.IGNORE_VALUE, cfg.INPUT.FORMAT == "BGR"
        )
        self._predictions: list[tuple[Any, Tensor]] = []
        self._render_time = time.monotonic()

    def before_train(self) -> None:
        if self.state.is_validation_due:
            self._gather_and_write()

    def before_step(self) -> None:
        state = self.state
        is_active = state.cfg.DATASETS.FOLDER and state.progress >= _MIN_LABEL_ERROR_PROGRESS
        if is_active and isinstance(state.model, MultiScaleSegmentor):
            # Not a module hook: compiled code ignores those that are added after compilation.
            state.model.logits_observer = lambda *prediction: self._predictions.append(prediction)

    def after_step(self) -> None:
        model: Any = self.state.model
        self._remove_observer()
        for batch, logits in self._predictions:
            self._detector.process_batch(batch, logits, model.tile_grid(model.train_scales))
        self._predictions.clear()
        if self.state.is_validation_due or self.state.is_subset_evaluation_due:
            self._gather_and_write()

    def after_train(self) -> None:
        self._remove_observer()

    def _remove_observer(self) -> None:
        if isinstance(self.state.model, MultiScaleSegmentor):
            self.state.model.logits_observer = None

    def _gather_and_write(self) -> None:
        detector = self._detector
        for file_names, candidates in comm.gather((detector.seen_file_names, detector.candidates)):
            detector.seen_file_names |= file_names
            detector.merge_candidates(candidates)
        run_on_main_process(self._write_report)

    def _write_report(self) -> None:
        state = self.state
        is_recent = time.monotonic() < self._render_time + _MIN_RENDER_INTERVAL_SECONDS
        if is_recent and not state.is_validation_due:
            return
        self._render_time = time.monotonic()
        directory = state.directory
        dataset_name, evaluator = state.primary_evaluator
        display_name = get_display_name(dataset_name)
        series = _read_series(directory.directory / METRICS_FILE)
        report = Report(
            title=directory.directory.resolve().name,
            iteration=state.iteration,
            max_iter=state.max_iter,
            rationale=state.rationale,
            dataset_report=state.dataset_report,
            losses={name: x for name, x in series.items() if name.startswith("loss")},
            validations=series[f"{display_name}/{state.primary_metric}"],
            subset_evaluations=series[SUBSET_METRIC_KEY],
            primary_metric=state.primary_metric,
            metrics=state.results.get(display_name, {}),
            evaluator=evaluator,
            label_error_detector=self._detector,
        )
        file_name = find_free_name(directory.is_writable, "report", suffix=".html")
        directory.write(file_name, report.render_html())
        if state.is_complete:
            logger.info("The report is %s.", directory.directory / file_name)


def _read_series(metrics_path: Path) -> dict[str, Series]:
    """Unlike the event storage, the file also has the values from before a run was resumed."""
    series: dict[str, Series] = defaultdict(dict)
    for line in metrics_path.read_bytes().splitlines() if metrics_path.exists() else ():
        with suppress(KeyError, ValueError):  # a line truncated by SIGKILL
            row = json.loads(line)
            for name, value in row.items():
                series[name][row["iteration"] + 1] = value
    return series
