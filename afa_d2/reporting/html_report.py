"""A run's ``report.html``: a self-contained page with no scripts and no external resources."""

import base64
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..data.validation import DatasetReport
from ..evaluation.evaluator import Metrics
from ..evaluation.segmentation import SegmentationEvaluator, select_summary_metrics
from ..utils.file_io import read_text
from ..visualization.plots import plot_training_curves
from .label_errors import LabelErrorDetector

Series = dict[int, float]  # values by iteration

_TEMPLATE_PATH = Path(__file__).with_name("report.html.jinja")
_METRIC_BY_COLUMN = {"IoU": "IoU", "Dice": "Dice", "Precision": "Precision", "Recall": "ACC"}


class _ClassRow(NamedTuple):
    name: str
    color: Sequence[int]
    values: list[float]


@dataclass(kw_only=True)
class Report:
    """The content of a run's report.

    Attributes:
        title: the name of the run.
        iteration, max_iter: the number of completed iterations, and the total number.
        rationale: of the auto-configuration, one line per setting.
        dataset_report: the detected dataset format and its warnings.
        losses: the series of each ``loss_*`` term, by name.
        validations: the primary metric of each full validation.
        subset_evaluations: the primary metric of each subset evaluation.
        primary_metric: its name.
        metrics: those of the latest validation, or empty before the first.
        evaluator: that of the latest validation.
        label_error_detector: provides the label-error candidates.
    """

    title: str
    iteration: int
    max_iter: int
    rationale: Sequence[str]
    dataset_report: DatasetReport
    losses: Mapping[str, Series]
    validations: Series
    subset_evaluations: Series
    primary_metric: str
    metrics: Metrics
    evaluator: Any
    label_error_detector: LabelErrorDetector

    def render_html(self) -> bytes:
        """Render the page as UTF-8."""
        from jinja2 import Environment

        environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
        environment.filters["base64"] = _encode_base64
        environment.filters["metric"] = _format_metric
        template = environment.from_string(read_text(_TEMPLATE_PATH))

        metric_curves = {
            "validation": self.validations,
            "validation subset": self.subset_evaluations,
        }
        candidates = self.label_error_detector.candidates
        page = template.render(
            title=self.title,
            iteration=self.iteration,
            max_iteration=self.max_iter,
            primary_metric=self.primary_metric,
            metrics=self.metrics,
            summary_metrics=select_summary_metrics(self.metrics),
            curves_png=plot_training_curves(self.primary_metric, metric_curves, self.losses),
            has_subset_evaluations=bool(self.subset_evaluations),
            segmentation=self._describe_segmentation(),
            label_errors=candidates,
            label_errors_jpeg=self.label_error_detector.render_jpeg() if candidates else None,
            checked_image_count=len(self.label_error_detector.seen_file_names),
            rationale=self.rationale,
            dataset_warnings=self.dataset_report.warnings,
            dataset_description=self.dataset_report.decided,
        )
        # A file name that is not valid UTF-8 contains surrogates.
        return page.encode(errors="backslashreplace")

    def _describe_segmentation(self) -> dict[str, Any] | None:
        """Return the per-class results of the latest validation, if it has any."""
        evaluator = self.evaluator
        if not isinstance(evaluator, SegmentationEvaluator) or not self.metrics:
            return None
        label_space = evaluator.label_space
        class_rows = []
        for label in label_space.foreground_first:
            values = [evaluator.class_metrics[name][label] for name in _METRIC_BY_COLUMN.values()]
            row = _ClassRow(label_space.names[label], label_space.colors[label], values)
            class_rows.append(row)
        return {
            "image_count": evaluator.image_count,
            "dataset_size": len(evaluator.records),
            "columns": list(_METRIC_BY_COLUMN),
            "class_rows": class_rows,
            "failure_case_jpeg": evaluator.failure_case_jpeg,
        }


def _encode_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _format_metric(value: float) -> str:
    return "–" if math.isnan(value) else f"{value:.1f}"
