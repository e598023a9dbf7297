"""The pixel-level metrics of ``cityscapesscripts``, computed in memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..data import Record
from ..data.datasets.cityscapes import LABEL_IDS
from ..data.readers.images import open_file
from ..data.readers.labels import check_same_size
from ..utils.errors import UserError
from .confusion_matrix import (
    SparseConfusion,
    compute_percentage,
    count_tp_fp_fn,
    find_runs,
    nanmean,
)
from .evaluator import Metrics
from .segmentation import (
    SegmentationEvaluator,
    build_named_metrics,
    compute_class_metrics,
    format_metric_table,
)

_CATEGORIES = ("flat", "construction", "object", "nature", "sky", "human", "vehicle")
_CATEGORY_HAS_INSTANCES = np.isin(_CATEGORIES, ["human", "vehicle"])
_CATEGORY_BY_TRAIN_ID = np.repeat(range(len(_CATEGORIES)), [2, 3, 3, 2, 1, 2, 6])
# The benchmark's mean instance areas in pixels, by train id; 0 for classes without instances.
_MEAN_INSTANCE_AREA = np.zeros(len(_CATEGORY_BY_TRAIN_ID))
_MEAN_INSTANCE_AREA[11:15] = 3462.4756337644, 3930.4788056518, 12794.0202738185, 27855.1264367816
_MEAN_INSTANCE_AREA[15:19] = 35732.1511111111, 67583.7075812274, 6298.7200839748, 4672.3249222261
_INSTANCE_ID_DIVISOR = 1000  # instance id = label id × 1000 + instance index
# Covers the label id of every 16-bit instance id. Label ids that are not evaluated map to -1.
_TRAIN_ID_BY_LABEL_ID = np.array(
    [LABEL_IDS.value_to_label.get(label_id, -1) for label_id in range(66)]
)


class _ImageConfusions(NamedTuple):
    """The confusion matrices of one image.

    Attributes:
        unweighted: pixel counts.
        instance_weighted: (K, K + 1), in which the pixels of each instance sum to the mean
            instance area of its class.
    """

    unweighted: SparseConfusion
    instance_weighted: np.ndarray


class CityscapesEvaluator(SegmentationEvaluator):
    """Adds the instance-weighted and the category-level metrics of Cityscapes.

    The added keys are iIoU, iIoU-<class>, category_mIoU, category_iIoU, category_IoU-<category>
    and category_iIoU-<category>.
    """

    table_columns = ("IoU", "iIoU")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for record in self.records.values():
            if "instance_file_name" not in record:
                raise UserError(
                    f"iIoU needs an _instanceIds.png file beside {record['sem_seg_file_name']}, "
                    "but there is none. Extract all of gtFine_trainvaltest.zip again."
                )

    def measure(self, record: Record, prediction: np.ndarray) -> _ImageConfusions:
        """Return the unweighted and the instance-weighted confusion matrix of one image.

        Args:
            record: the image's dataset record.
            prediction: (H, W) train ids.
        """
        unweighted = super().measure(record, prediction)
        instance_path = record["instance_file_name"]
        instance_map = np.asarray(open_file(instance_path))
        check_same_size(instance_map.shape, prediction.shape, instance_path, "its labels")
        weighted = _count_instance_weighted_confusion(
            instance_map, prediction, len(self.label_space)
        )
        return _ImageConfusions(unweighted=unweighted, instance_weighted=weighted)

    def get_confusion(self, measure: _ImageConfusions) -> SparseConfusion:
        return measure.unweighted

    def compute_metrics(self, matrix: np.ndarray, measures: Sequence[_ImageConfusions]) -> Metrics:
        """Compute the class-level and the category-level metrics.

        Args:
            matrix: the unweighted (K, K + 1) confusion matrix, summed over all images.
            measures: the confusion matrices of each image.
        """
        weighted_matrix = np.zeros(matrix.shape)
        for measure in measures:
            weighted_matrix += measure.instance_weighted
        class_iiou = _compute_instance_iou(matrix, weighted_matrix, _MEAN_INSTANCE_AREA > 0)

        category_matrix = _sum_by_category(matrix)
        category_iou = compute_class_metrics(category_matrix)["IoU"]
        category_iiou = _compute_instance_iou(
            category_matrix, _sum_by_category(weighted_matrix), _CATEGORY_HAS_INSTANCES
        )
        return {
            **super().compute_metrics(matrix, measures),
            "iIoU": nanmean(class_iiou),
            "category_mIoU": nanmean(category_iou),
            "category_iIoU": nanmean(category_iiou),
            **build_named_metrics("iIoU", self.label_space.names, class_iiou),
            **build_named_metrics("category_IoU", _CATEGORIES, category_iou),
            **build_named_metrics("category_iIoU", _CATEGORIES, category_iiou),
        }

    def format_metrics(self, metrics: Metrics) -> str:
        metric_names = ["category_IoU", "category_iIoU"]
        category_table = format_metric_table(metrics, "category", _CATEGORIES, metric_names)
        return f"{category_table}\n\n{super().format_metrics(metrics)}"


def _count_instance_weighted_confusion(
    instance_map: np.ndarray, prediction: np.ndarray, num_classes: int
) -> np.ndarray:
    """Return the (K, K + 1) instance-weighted confusion matrix of two (H, W) maps."""
    instance_map = instance_map.ravel()
    prediction = prediction.ravel()
    run_starts, run_lengths = find_runs(instance_map, prediction)
    instance_ids = instance_map[run_starts].astype(int)
    train_ids = _TRAIN_ID_BY_LABEL_ID[instance_ids // _INSTANCE_ID_DIVISOR]

    is_instance = instance_ids > _INSTANCE_ID_DIVISOR
    is_evaluated = is_instance & (train_ids >= 0) & (train_ids < num_classes)
    instance_ids = instance_ids[is_evaluated]
    train_ids = train_ids[is_evaluated]
    run_lengths = run_lengths[is_evaluated]
    predicted_ids = np.minimum(prediction[run_starts[is_evaluated]], num_classes)

    instance_areas = np.bincount(instance_ids, weights=run_lengths)[instance_ids]
    weights = run_lengths * _MEAN_INSTANCE_AREA[train_ids] / instance_areas
    matrix = np.zeros((num_classes, num_classes + 1))
    np.add.at(matrix, (train_ids, predicted_ids), weights)
    return matrix


def _compute_instance_iou(
    matrix: np.ndarray, weighted_matrix: np.ndarray, has_instances: np.ndarray
) -> np.ndarray:
    """Return the (K,) iIoU in percent, which is NaN where ``has_instances`` is false."""
    tp, _, fn = count_tp_fp_fn(weighted_matrix)
    fp = count_tp_fp_fn(matrix).fp  # False positives belong to no instance, so are unweighted.
    return np.where(has_instances, compute_percentage(tp, tp + fn + fp), np.nan)


def _sum_by_category(matrix: np.ndarray) -> np.ndarray:
    """Reduce a (K, K + 1) confusion matrix of classes to a (C, C + 1) matrix of categories."""
    category_count = len(_CATEGORIES)
    category_by_column = np.append(_CATEGORY_BY_TRAIN_ID, category_count)
    one_hot = np.eye(category_count + 1)[category_by_column]
    return one_hot[:-1, :-1].T @ matrix @ one_hot
