"""Plots of evaluation results and training curves, rendered as PNG files."""

import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .fonts import select_font

Series = Mapping[int, float]  # values by iteration

_MAX_CLASSES_WITH_TICK_LABELS = 60
_MAX_CLASSES_WITH_CELL_VALUES = 25
_MAX_TICK_LABEL_LENGTH = 24
_MAX_POINTS_WITH_MARKERS = 39
# At Matplotlib's 100 dpi this is the width of the report's page, so text is not scaled down.
_CURVES_WIDTH_INCHES = 9.6
_CURVES_ROW_HEIGHT_INCHES = 2.8
_SMOOTHING_SIGMA_FRACTION = 0.04  # of the number of points in a series


def plot_precision_recall(
    recall: np.ndarray, precision: np.ndarray, best_point: tuple[float, float], title: str
) -> bytes:
    """Plot a precision-recall curve over the contour lines of the F-measure.

    Args:
        recall: (T,), one value per threshold.
        precision: (T,), one value per threshold.
        best_point: the (recall, precision) to mark.
        title: drawn literally.
    """
    figure = _create_figure(4.5, 4.5)
    axes = figure.subplots()
    grid = np.linspace(0.01, 1, 100)
    recall_grid, precision_grid = np.meshgrid(grid, grid)
    f_measure = 2 * recall_grid * precision_grid / (recall_grid + precision_grid)
    contour_levels = np.arange(1, 10) / 10
    contours = axes.contour(recall_grid, precision_grid, f_measure, contour_levels, colors="0.8")
    axes.clabel(contours, fontsize=7, colors="0.5")
    has_matches = recall > 0
    axes.plot(recall[has_matches], precision[has_matches])
    best_recall, best_precision = best_point
    axes.plot(best_recall, best_precision, "ko")
    axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="Recall", ylabel="Precision", aspect=1)
    axes.set_title(title, parse_math=False)
    return _encode_png(figure)


def plot_confusion_matrix(matrix: np.ndarray, class_names: Sequence[str]) -> bytes:
    """Plot a confusion matrix, with each row in percent of its ground-truth class.

    Args:
        matrix: (K, K + 1) pixel counts. The last column is counted in the totals but not drawn.
        class_names: K names.
    """
    num_classes = len(class_names)
    row_totals = np.maximum(matrix.sum(axis=1, keepdims=True), 1)
    percentages = 100 * matrix[:, :-1] / row_totals
    size_inches = min(3.5 + 0.35 * num_classes, 16)
    figure = _create_figure(size_inches, size_inches)
    axes = figure.subplots()
    heatmap = axes.imshow(percentages, cmap="Blues", vmin=0, vmax=100)
    figure.colorbar(heatmap, shrink=0.7, label="% of the true class")
    axes.set(xlabel="Predicted", ylabel="True")
    if num_classes <= _MAX_CLASSES_WITH_TICK_LABELS:
        _set_class_ticks(axes, class_names)
    if num_classes <= _MAX_CLASSES_WITH_CELL_VALUES:
        for row, column in np.argwhere(percentages >= 0.5):
            percentage = percentages[row, column]
            color = "white" if percentage > 50 else "black"
            axes.text(column, row, f"{percentage:.0f}", ha="center", va="center", color=color)
    return _encode_png(figure)


def plot_training_curves(
    metric_name: str, metric_curves: Mapping[str, Series], losses: Mapping[str, Series]
) -> bytes:
    """Plot a metric, followed by one panel for each loss term.

    Each term has a separate y axis, because a noisy term such as RMI would hide the others' trends.

    Args:
        metric_name: the title of the first panel.
        metric_curves: the series of the first panel, by legend label. Empty ones are omitted.
        losses: the series of each loss term, by name. They are drawn smoothed, over the raw values.
    """
    panel_count = 1 + len(losses)
    column_count = 2 if panel_count in (1, 2, 4) else 3
    row_count = math.ceil(panel_count / column_count)
    figure = _create_figure(_CURVES_WIDTH_INCHES, _CURVES_ROW_HEIGHT_INCHES * row_count)

    def add_panel(title: str) -> Any:
        axes = figure.add_subplot(row_count, column_count, len(figure.axes) + 1, xlabel="Iteration")
        caption = select_font(title)
        axes.set_title(caption.text, font=Path(caption.font_path), fontsize=13, parse_math=False)
        axes.locator_params(axis="x", nbins=4, integer=True)
        axes.grid(alpha=0.3)
        return axes

    metric_axes = add_panel(metric_name)
    for label, series in metric_curves.items():
        if series:
            iterations, values = _convert_to_arrays(series)
            marker = "o" if len(series) <= _MAX_POINTS_WITH_MARKERS else None
            metric_axes.plot(iterations, values, marker=marker, label=label)
    if metric_axes.lines:
        metric_axes.legend()

    for name, series in losses.items():
        loss_axes = add_panel(name)
        iterations, values = _convert_to_arrays(series)
        marker = "o" if len(series) == 1 else None
        loss_axes.plot(iterations, values, color="C0", alpha=0.25, linewidth=1)
        loss_axes.plot(iterations, _smooth_values(values), color="C0", linewidth=2, marker=marker)
    return _encode_png(figure)


def _convert_to_arrays(series: Series) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N,) iterations in ascending order, and their (N,) values."""
    iterations = sorted(series)
    values = [series[iteration] for iteration in iterations]
    return np.array(iterations), np.array(values, float)


def _smooth_values(values: np.ndarray) -> np.ndarray:
    """Apply a Gaussian filter to (N,) values. Non-finite values are skipped and left unchanged."""
    from scipy.ndimage import gaussian_filter1d  # slow to import

    smoothed = values.copy()
    is_finite = np.isfinite(values)
    if is_finite.any():
        sigma = _SMOOTHING_SIGMA_FRACTION * is_finite.sum()
        smoothed[is_finite] = gaussian_filter1d(values[is_finite], sigma)
    return smoothed


def _set_class_ticks(axes: Any, class_names: Sequence[str]) -> None:
    labels = [select_font(name[:_MAX_TICK_LABEL_LENGTH]) for name in class_names]
    texts = [label.text for label in labels]
    axes.set_xticks(range(len(labels)), texts, rotation=90, parse_math=False)
    axes.set_yticks(range(len(labels)), texts, parse_math=False)
    for tick_labels in (axes.get_xticklabels(), axes.get_yticklabels()):
        for tick_label, label in zip(tick_labels, labels, strict=True):
            tick_label.set_font(Path(label.font_path))


def _create_figure(width_inches: float, height_inches: float) -> Any:
    from matplotlib.figure import Figure  # slow to import, and most commands draw no plot

    return Figure(figsize=(width_inches, height_inches), layout="constrained")


def _encode_png(figure: Any) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()
