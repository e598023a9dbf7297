"""Per-volume evaluation of slice-wise predictions, which are also saved as label volumes."""

import logging
import zlib
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..data import Record, read_labels
from ..data.file_matching import split_suffix
from ..data.readers.volumes import (
    VOLUME_SUFFIXES,
    check_same_grid,
    list_volume_files,
    read_label_volume,
    read_scan,
    write_label_volume,
)
from ..utils.distributed import comm
from ..utils.file_io import OutputDirectory
from .confusion_matrix import count_confusion, nanmean, sum_confusions
from .evaluator import Evaluator, Metrics
from .segmentation import (
    build_named_metrics,
    compute_class_metrics,
    format_metric_table,
    format_summary_metrics,
)

logger = logging.getLogger(__name__)

_METRIC_NAMES = ("IoU", "Dice")


class VolumeEvaluator(Evaluator):
    """Computes IoU and Dice in percent for each class and volume, and averages over the volumes.

    A volume is excluded from a class's mean if the class is in neither its ground truth nor its
    prediction. mIoU and mDice average all classes; fgIoU and fgDice exclude class 0 (background).
    """

    primary_metric = "fgDice"
    saved_suffixes = tuple(sorted(VOLUME_SUFFIXES, reverse=True))

    def files(self) -> list[str]:
        file_names = list(super().files())
        for scan_path in self._group_by_volume(self.records):
            volume_paths = list_volume_files(_get_prediction_path(scan_path))
            file_names += [str(path) for path in volume_paths]
        return file_names

    def reset(self) -> None:
        super().reset()
        self.compressed_slices: dict[str, bytes] = {}

    def process_one(self, record: Record, prediction: np.ndarray) -> None:
        """Measure one slice, and keep its prediction if the volumes are to be saved.

        Args:
            record: the slice's dataset record.
            prediction: (H, W) labels.
        """
        super().process_one(record, prediction)
        if self.outputs:
            compressed_slice = zlib.compress(prediction.tobytes(), level=1)
            self.compressed_slices[record["file_name"]] = compressed_slice

    def evaluate(self) -> dict[str, Metrics] | None:
        slices_by_rank = comm.gather(self.compressed_slices)
        if self.outputs and comm.is_main_process():
            compressed_slices: dict[str, bytes] = {}
            for rank_slices in slices_by_rank:
                compressed_slices.update(rank_slices)
            self._write_volumes(compressed_slices, self.outputs)
        return super().evaluate()

    def read_saved(self, path: Path, record: Record) -> np.ndarray:
        """Return the (H, W) labels of one slice of a saved prediction.

        Args:
            path: a label volume on the same voxel grid as the ground truth.
            record: the slice's dataset record.
        """
        ground_truth_path = record["sem_seg_file_name"]
        prediction = read_label_volume(path, self.label_space)
        ground_truth = read_label_volume(ground_truth_path, self.label_space)
        check_same_grid(prediction.geometry, ground_truth.geometry, path, ground_truth_path)
        return prediction.voxels[record["slice"]]

    def measure(self, record: Record, prediction: np.ndarray) -> Any:
        """Return the confusion matrix of one slice, or None if it has no labels.

        Args:
            record: the slice's dataset record.
            prediction: (H, W) labels.
        """
        if "sem_seg_file_name" not in record:
            return None
        return count_confusion(read_labels(record), prediction, len(self.label_space))

    def summarise(self, measures: Mapping[str, Any]) -> Metrics:
        confusions_by_volume = self._group_by_volume(measures)
        if None in measures.values():
            return {"volumes": len(confusions_by_volume)}
        volume_names = [split_suffix(path)[0] for path in confusions_by_volume]
        volume_metrics = [
            compute_class_metrics(sum_confusions(confusions, len(self.label_space)))
            for confusions in confusions_by_volume.values()
        ]
        metrics: Metrics = {}
        for metric_name in _METRIC_NAMES:
            values = np.stack([volume[metric_name] for volume in volume_metrics])  # (volumes, K)
            class_means = np.array([nanmean(column) for column in values.T])
            foreground_means = np.array([nanmean(row) for row in values[:, 1:]])
            metrics[f"m{metric_name}"] = nanmean(class_means)
            metrics[f"fg{metric_name}"] = nanmean(class_means[1:])
            metrics |= build_named_metrics(metric_name, self.label_space.names, class_means)
            metrics |= build_named_metrics(f"fg{metric_name}", volume_names, foreground_means)
        logger.info(
            "%s, %d volumes:\n%s\n\n%s\n%s",
            self.title,
            len(volume_names),
            format_metric_table(metrics, "volume", volume_names, ("fgIoU", "fgDice")),
            format_metric_table(metrics, "class", self.label_space.names, _METRIC_NAMES),
            format_summary_metrics(metrics),
        )
        return metrics

    def _group_by_volume(self, value_by_slice: Mapping[str, Any]) -> dict[Path, list[Any]]:
        """Group values that are keyed by slice file name by scan path, in slice order."""
        values_by_volume = defaultdict(list)
        for file_name, record in self.records.items():
            if file_name in value_by_slice:
                scan_path = Path(record["whole_file_name"])
                values_by_volume[scan_path].append(value_by_slice[file_name])
        return values_by_volume

    def _write_volumes(
        self, compressed_slices: Mapping[str, bytes], outputs: OutputDirectory
    ) -> None:
        for scan_path, slices in self._group_by_volume(compressed_slices).items():
            geometry = read_scan(scan_path).geometry
            buffer = b"".join(map(zlib.decompress, slices))
            labels = np.frombuffer(buffer, self.label_space.dtype).reshape(geometry.size[::-1])
            with outputs.stage_file(_get_prediction_path(scan_path)) as path:
                write_label_volume(labels, geometry, path)


def _get_prediction_path(scan_path: Path) -> Path:
    """Return the path of a scan's predicted volume, relative to the output directory."""
    stem, suffix = split_suffix(scan_path)
    return Path("predictions", stem + suffix)
