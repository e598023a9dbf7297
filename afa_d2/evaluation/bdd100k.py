"""The semantic segmentation metrics of the BDD100K toolkit."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .confusion_matrix import count_tp_fp_fn, nanmean
from .evaluator import Metrics
from .segmentation import SegmentationEvaluator, build_named_metrics, compute_class_metrics


class BDD100KEvaluator(SegmentationEvaluator):
    """Computes the toolkit's metrics in percent: mIoU, mAcc, fIoU, pAcc, IoU-<class>, Acc-<class>.

    As in the toolkit, means cover only the classes in the ground truth, and Acc is precision.
    """

    table_columns = ("IoU", "Acc")
    scores_missing_files = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The toolkit counts a predicted value that is not a class index as a false negative.
        non_class_values = tuple(range(len(self.label_space), 255))
        self.saved_space = replace(self.saved_space, ignored_values=non_class_values)

    def compute_metrics(self, matrix: np.ndarray, measures: Sequence[Any]) -> Metrics:
        """Compute the toolkit's metrics.

        Args:
            matrix: the (K, K + 1) confusion matrix, summed over all images.
            measures: the confusion matrix of each image.
        """
        detectron2_metrics = super().compute_metrics(matrix, measures)
        class_metrics = compute_class_metrics(matrix)
        tp, _, fn = count_tp_fp_fn(matrix)
        is_present = tp + fn > 0
        iou = np.where(is_present, class_metrics["IoU"], np.nan)
        precision = np.where(is_present, np.nan_to_num(class_metrics["Precision"]), np.nan)
        return {
            "mIoU": nanmean(iou),
            "mAcc": nanmean(precision),
            "fIoU": detectron2_metrics["fwIoU"],
            "pAcc": detectron2_metrics["pACC"],
            **build_named_metrics("IoU", self.label_space.names, iou),
            **build_named_metrics("Acc", self.label_space.names, precision),
        }
