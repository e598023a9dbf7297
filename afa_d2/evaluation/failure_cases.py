"""The images with the highest pixel error rate, drawn beside their ground truth and errors."""

import threading
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import cv2
import numpy as np

from ..data import LabelSpace, Record, read_labels
from ..data.readers.samples import read_record_rgb
from ..utils.errors import UserError
from ..visualization.drawing import (
    add_legend,
    downsample,
    draw_contact_sheet,
    draw_overlay,
    encode_image,
)

_MAX_CASES = 8
_MAX_PANEL_SIZE = 480
_ERROR_COLOR = (255, 0, 0)


class FailureCase(NamedTuple):
    """An image's error rate, and its (h, w) prediction downsampled to the size of a panel."""

    error_rate: float
    file_name: str
    prediction: np.ndarray


class ComparisonRow(NamedTuple):
    """One row of a comparison sheet: an (H, W, 3) uint8 RGB image and two (H, W) label maps."""

    caption: str
    image: np.ndarray
    ground_truth: np.ndarray
    prediction: np.ndarray


class FailureCaseCollector:
    """Keeps the predictions with the highest error rate, in descending order."""

    def __init__(self) -> None:
        self.cases: list[FailureCase] = []
        self._lock = threading.Lock()

    def add_case(self, error_rate: float, file_name: str, prediction: np.ndarray) -> None:
        """Keep a prediction if it is among the worst so far. Thread-safe.

        Args:
            error_rate: the fraction of labelled pixels that are misclassified.
            file_name: the ``file_name`` of the image's record.
            prediction: (H, W) labels.
        """
        prediction = downsample(prediction, _MAX_PANEL_SIZE, cv2.INTER_NEAREST)
        case = FailureCase(error_rate, file_name, prediction)
        with self._lock:
            self.keep_worst([*self.cases, case])

    def keep_worst(self, cases: list[FailureCase]) -> None:
        """Replace the stored cases with the worst of ``cases``."""
        worst_first = sorted(cases, key=lambda case: (-case.error_rate, case.file_name))
        self.cases = worst_first[:_MAX_CASES]

    def render_jpeg(self, records: Mapping[str, Record]) -> bytes:
        """Render the comparison sheet of the cases, given the dataset's records by file name."""
        rows = []
        for case in self.cases:
            record = records[case.file_name]
            ground_truth = downsample(read_labels(record), _MAX_PANEL_SIZE, cv2.INTER_NEAREST)
            height, width = ground_truth.shape
            try:
                image = read_record_rgb(record)
                image = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
            except UserError:  # Offline evaluation does not require readable images.
                image = np.zeros((height, width, 3), np.uint8)
            rows.append(ComparisonRow(record["name"], image, ground_truth, case.prediction))
        return render_comparison_sheet(rows, record["label_space"])


def render_comparison_sheet(rows: Iterable[ComparisonRow], label_space: LabelSpace) -> bytes:
    """Render a JPEG contact sheet of images, ground truth, predictions and error maps.

    Args:
        rows: one per image.
        label_space: provides the class names and colours.
    """
    colors = label_space.colors
    background = label_space.background
    panels = []
    for row in rows:
        is_labelled = row.ground_truth != label_space.ignore
        is_error = (row.ground_truth != row.prediction) & is_labelled
        error_rate = is_error.sum() / max(is_labelled.sum(), 1)
        error_map = row.image // 3
        error_map[is_error] = _ERROR_COLOR
        panels += [
            (row.caption, row.image),
            ("ground truth", draw_overlay(row.image, row.ground_truth, colors, background)),
            ("prediction", draw_overlay(row.image, row.prediction, colors, background)),
            (f"error {error_rate:.1%}", error_map),
        ]
    legend_labels = [label for label in range(len(label_space)) if label != background]
    sheet = add_legend(
        draw_contact_sheet(panels),
        names=[label_space.names[label] for label in legend_labels],
        colors=[colors[label] for label in legend_labels],
    )
    return encode_image(sheet, "JPEG")
