"""Semantic segmentation metrics, computed from one confusion matrix for the whole split."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..data import Record, read_labels
from ..data.readers.labels import check_same_size
from ..utils.distributed import comm
from ..visualization.plots import plot_confusion_matrix
from ..visualization.tables import format_table
from .confusion_matrix import (
    SparseConfusion,
    compute_percentage,
    count_confusion,
    count_tp_fp_fn,
    nanmean,
    sum_confusions,
)
from .evaluator import Evaluator, Metrics
from .failure_cases import FailureCaseCollector

logger = logging.getLogger(__name__)

_CONFUSION_PLOT_FILE = "confusion.png"
_FAILURE_CASES_FILE = "worst_images.jpg"


class SegmentationEvaluator(Evaluator):
    """Computes Detectron2's metrics in percent: mIoU, fwIoU, mACC, pACC, IoU-<class>, ACC-<class>.

    A class that is predicted but absent from the ground truth has an IoU of 0. A class that is
    absent from both is excluded from the mean. With two classes, the primary metric is the
    foreground IoU, because the background would inflate the mean.

    Attributes:
        image_count: the number of images in the last evaluation.
        class_metrics: the per-class IoU, Dice, Precision and ACC of the last evaluation.
        failure_case_jpeg: the contact sheet of the last evaluation's failure cases, or empty.
    """

    table_columns: tuple[str, ...] = ("IoU", "ACC")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.foreground_label = (
            self.label_space.foreground_first[0] if len(self.label_space) == 2 else None
        )
        if self.foreground_label is not None and self.primary_metric == Evaluator.primary_metric:
            self.primary_metric = f"IoU-{self.label_space.names[self.foreground_label]}"

    def files(self) -> list[str]:
        return [*super().files(), _CONFUSION_PLOT_FILE, _FAILURE_CASES_FILE]

    def reset(self) -> None:
        super().reset()
        self.failure_cases = FailureCaseCollector()
        self.failure_case_jpeg = b""

    def evaluate(self) -> dict[str, Metrics] | None:
        cases_by_rank = comm.gather(self.failure_cases.cases)
        self.failure_cases.keep_worst([case for cases in cases_by_rank for case in cases])
        return super().evaluate()

    def measure(self, record: Record, prediction: np.ndarray) -> Any:
        """Return the confusion matrix of one image.

        Args:
            record: the image's dataset record.
            prediction: (H, W) labels.
        """
        ground_truth = read_labels(record)
        check_same_size(
            ground_truth.shape,
            prediction.shape,
            record["sem_seg_file_name"],
            f"the prediction for {record['file_name']}",
        )
        num_classes = len(self.label_space)
        confusion = count_confusion(ground_truth, prediction, num_classes)
        if self.outputs:
            error_rate = confusion.compute_error_rate(num_classes)
            self.failure_cases.add_case(error_rate, record["file_name"], prediction)
        return confusion

    def summarise(self, measures: Mapping[str, Any]) -> Metrics:
        image_measures = list(measures.values())
        matrix = sum_confusions(map(self.get_confusion, image_measures), len(self.label_space))
        metrics = self.compute_metrics(matrix, image_measures)
        self.image_count = len(measures)
        self.class_metrics = compute_class_metrics(matrix)
        self._log_metrics(metrics)
        if self.outputs:
            confusion_plot = plot_confusion_matrix(matrix, self.label_space.names)
            self.outputs.write(_CONFUSION_PLOT_FILE, confusion_plot)
            if self.failure_cases.cases:
                self.failure_case_jpeg = self.failure_cases.render_jpeg(self.records)
                self.outputs.write(_FAILURE_CASES_FILE, self.failure_case_jpeg)
        return metrics

    def get_confusion(self, measure: Any) -> SparseConfusion:
        """Extract the confusion matrix from a return value of `measure`."""
        return measure

    def compute_primary_metric(self, matrix: np.ndarray) -> float:
        """Return the mIoU, or the foreground IoU, of a (K, K + 1) confusion matrix."""
        iou = compute_class_metrics(matrix)["IoU"]
        if self.foreground_label is None:
            return nanmean(iou)
        return float(iou[self.foreground_label])

    def compute_metrics(self, matrix: np.ndarray, measures: Sequence[Any]) -> Metrics:
        """Compute the metrics of the split.

        Args:
            matrix: the (K, K + 1) confusion matrix, summed over all images.
            measures: the return value of `measure` for each image.
        """
        tp, _, fn = count_tp_fp_fn(matrix)
        class_metrics = compute_class_metrics(matrix)
        iou = class_metrics["IoU"]
        recall = class_metrics["ACC"]
        pixel_count = matrix.sum()
        weighted_iou_sum = np.nansum(iou * (tp + fn)) / 100
        return {
            "mIoU": nanmean(iou),
            "fwIoU": float(compute_percentage(weighted_iou_sum, pixel_count)),
            "mACC": nanmean(recall),
            "pACC": float(compute_percentage(tp.sum(), pixel_count)),
            **build_named_metrics("IoU", self.label_space.names, iou),
            **build_named_metrics("ACC", self.label_space.names, recall),
        }

    def format_metrics(self, metrics: Metrics) -> str:
        """Format the per-class table and the summary line for the log."""
        class_table = format_metric_table(
            metrics, "class", self.label_space.names, self.table_columns
        )
        return f"{class_table}\n{format_summary_metrics(metrics)}"

    def _log_metrics(self, metrics: Metrics) -> None:
        heading = f"{self.title}, {self.image_count}"
        if self.image_count < len(self.records):
            heading += f" of {len(self.records)}"
        heading += " images:"
        if self.foreground_label is not None:
            class_name = self.label_space.names[self.foreground_label]
            iou = self.class_metrics["IoU"][self.foreground_label]
            dice = self.class_metrics["Dice"][self.foreground_label]
            heading += f" {class_name} IoU {iou:.2f}, Dice {dice:.2f}"
        logger.info("%s\n%s", heading, self.format_metrics(metrics))


def compute_class_metrics(matrix: np.ndarray) -> dict[str, np.ndarray]:
    """Return the (K,) percentages IoU, Dice, Precision and ACC of a (K, K + 1) confusion matrix.

    ACC is Detectron2's name for recall.
    """
    tp, fp, fn = count_tp_fp_fn(matrix)
    return {
        "IoU": compute_percentage(tp, tp + fp + fn),
        "Dice": compute_percentage(2 * tp, 2 * tp + fp + fn),
        "Precision": compute_percentage(tp, tp + fp),
        "ACC": compute_percentage(tp, tp + fn),
    }


def build_named_metrics(metric_name: str, names: Sequence[str], values: np.ndarray) -> Metrics:
    """Return ``values`` under the keys ``<metric_name>-<name>``.

    Args:
        metric_name: the key prefix, such as ``"IoU"``.
        names: N class, category or volume names.
        values: (N,) metric values.
    """
    return {
        f"{metric_name}-{name}": float(value) for name, value in zip(names, values, strict=True)
    }


def select_summary_metrics(metrics: Metrics) -> Metrics:
    """Return the metrics of the whole split, without those of `build_named_metrics`."""
    return {key: value for key, value in metrics.items() if "-" not in key}


def format_summary_metrics(metrics: Metrics) -> str:
    """Format the metrics of the whole split on one line."""
    summary = select_summary_metrics(metrics)
    return "  ".join(f"{key} {value:.2f}" for key, value in summary.items())


def format_metric_table(
    metrics: Metrics, name_header: str, names: Sequence[str], metric_names: Sequence[str]
) -> str:
    """Format the output of `build_named_metrics` as a Markdown table.

    Args:
        metrics: values by ``<metric name>-<name>``. Missing and NaN values are shown as a dash.
        name_header: the header of the first column.
        names: one per row.
        metric_names: one per remaining column.
    """
    rows = []
    for name in names:
        values = [metrics.get(f"{metric_name}-{name}", math.nan) for metric_name in metric_names]
        cells = [None if math.isnan(value) else value for value in values]
        rows.append([name, *cells])
    return format_table(rows, [name_header, *metric_names])
