"""The boundary benchmark as a Detectron2 evaluator."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...data import Record, read_labels
from ...data.catalog import get_metadata
from ...data.readers.boundaries import is_mat, read_annotations, read_boundary_map
from ...data.readers.labels import check_same_size
from ...inference.edge_nms import suppress_non_maxima
from ...inference.logits import Logits
from ...utils.errors import UserError
from ...utils.file_io import OutputDirectory
from ...visualization.plots import plot_precision_recall
from ..evaluator import Evaluator, Metrics
from .precision_recall import THRESHOLDS, PrecisionRecall, compute_ois_point, count_matches

logger = logging.getLogger(__name__)

# The tables have the file names and the columns of the official benchmark.
_SUMMARY_TABLE_FILE = "eval_bdry.txt"
_THRESHOLD_TABLE_FILE = "eval_bdry_thr.txt"
_IMAGE_TABLE_FILE = "eval_bdry_img.txt"
_PLOT_FILE = "pr_curve.png"


class BoundaryEvaluator(Evaluator):
    """Computes ODS, OIS and AP as fractions, and the threshold, recall and precision at ODS.

    Args:
        dataset_name: the name of a registered boundary dataset.
        output_dir: the directory for the metrics, tables and plot, or None to write no files.
        nms: whether to apply non-maximum suppression. Pass False for maps that are already thin.
    """

    task = "boundary"
    primary_metric = "ODS"
    saved_suffixes = (".mat", ".png")

    def __init__(self, dataset_name: str, output_dir: Path | None = None, nms: bool = True) -> None:
        super().__init__(dataset_name, output_dir)
        metadata = get_metadata(dataset_name)
        self.tolerance = metadata["tolerance"]
        self.nms_radius = metadata["nms_radius"] if nms else 0

    def prediction(self, output: Mapping[str, Any]) -> np.ndarray:
        return Logits.from_values(output["boundary"][None]).compute_edge_probabilities()

    def read_saved(self, path: Path, record: Record) -> np.ndarray:
        """Read (H, W) edge probabilities.

        Args:
            path: a ``.mat`` file, or an image in which boundaries are bright.
            record: the image's dataset record.
        """
        probabilities = read_boundary_map(path)
        white_fraction = (probabilities > 0.9).mean()
        if white_fraction > 0.5:
            raise UserError(
                f"{path} is mostly white ({white_fraction:.0%} of its pixels), but bright "
                "boundaries on a dark background are expected. Invert it."
            )
        return probabilities

    def files(self) -> list[str]:
        table_files = [_SUMMARY_TABLE_FILE, _THRESHOLD_TABLE_FILE, _IMAGE_TABLE_FILE]
        return [*super().files(), *table_files, _PLOT_FILE]

    def measure(self, record: Record, prediction: np.ndarray) -> np.ndarray:
        """Return the (99, 4) counts of `count_matches` for one image.

        Args:
            record: the image's dataset record.
            prediction: (H, W) edge probabilities in [0, 1].
        """
        path = record["sem_seg_file_name"]
        ground_truth = read_annotations(path) if is_mat(path) else read_labels(record)[None] == 1
        description = f"the prediction for {record['file_name']}"
        check_same_size(ground_truth.shape[1:], prediction.shape, path, description)
        if self.nms_radius:
            prediction = suppress_non_maxima(prediction, self.nms_radius) / 255
        return count_matches(prediction, ground_truth, self.tolerance)

    def summarise(self, measures: Mapping[str, np.ndarray]) -> Metrics:
        counts = np.stack(list(measures.values()))
        curve = PrecisionRecall.from_counts(counts.sum(axis=0))
        ods_point = curve.find_best_point()
        metrics = {
            "ODS": float(ods_point.f),
            "OIS": float(compute_ois_point(counts).f),
            "AP": float(curve.compute_average_precision()),
            "threshold": float(ods_point.threshold),
            "recall": float(ods_point.recall),
            "precision": float(ods_point.precision),
        }
        self._log_metrics(metrics, image_count=len(counts))
        if self.outputs:
            _write_tables(counts, self.outputs)
            plot = plot_precision_recall(
                curve.recall,
                curve.precision,
                best_point=(ods_point.recall, ods_point.precision),
                title=f"{self.title}: ODS {ods_point.f:.3f}",
            )
            self.outputs.write(_PLOT_FILE, plot)
        return metrics

    def _log_metrics(self, metrics: Metrics, image_count: int) -> None:
        logger.info(
            "%s, %d images: ODS %.4f  OIS %.4f  AP %.4f\nProtocol: %s; Guo-Hall thinning at %d "
            "thresholds; one-to-one matching to each annotator within %g of the diagonal.",
            self.title,
            image_count,
            metrics["ODS"],
            metrics["OIS"],
            metrics["AP"],
            f"NMS of radius {self.nms_radius}" if self.nms_radius else "no NMS",
            len(THRESHOLDS),
            self.tolerance,
        )


def _write_tables(counts: np.ndarray, outputs: OutputDirectory) -> None:
    """Write the official benchmark's three tables for (images, 99, 4) counts."""
    curve = PrecisionRecall.from_counts(counts.sum(axis=0))
    ois_point = compute_ois_point(counts)
    summary_row = [
        *curve.find_best_point(),
        ois_point.recall,
        ois_point.precision,
        ois_point.f,
        curve.compute_average_precision(),
    ]
    threshold_rows = np.column_stack([THRESHOLDS, curve.recall, curve.precision, curve.f])
    image_rows = [
        [image_number, *PrecisionRecall.from_counts(image_counts).find_best_point()]
        for image_number, image_counts in enumerate(counts, start=1)
    ]
    tables = {
        _SUMMARY_TABLE_FILE: [summary_row],
        _THRESHOLD_TABLE_FILE: threshold_rows,
        _IMAGE_TABLE_FILE: image_rows,
    }
    for file_name, rows in tables.items():
        with outputs.stage_file(file_name) as path:
            np.savetxt(path, np.array(rows, float), fmt="%10g")
