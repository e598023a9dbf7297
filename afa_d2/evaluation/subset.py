"""Subset evaluation: a fast estimate of the validation metric on a fixed set of crops."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from detectron2.config import CfgNode

from ..data import Record, read_labels, read_record_image
from ..data.readers.images import rescale_intensity
from ..data.resize import resize_for_inference
from ..inference.predictor import Predictor
from ..utils.sequences import subsample_evenly
from .confusion_matrix import count_confusion, sum_confusions


class SubsetEvaluator:
    """Evaluates a model on fixed crops of the validation images, at one scale and without flips.

    Args:
        cfg: provides the crop size, the test scales and the preprocessing.
        records: the validation records.
        crop_count: the maximum number of crops. An image contributes no more crops than are
            needed to equal its area.

    Attributes:
        windows: the crops, each as (h, w) labels and an (h, w, C) image.
    """

    def __init__(self, cfg: CfgNode, records: Sequence[Record], crop_count: int) -> None:
        scale = min(cfg.TEST.SCALES, key=lambda test_scale: abs(test_scale - 1))
        self.cfg = cfg.clone()
        self.cfg.TEST.update(SCALES=[scale], FLIP=False)
        # The crops are taken after resizing and intensity scaling.
        self.cfg.INPUT.update(MIN_SIZE_TEST=0, RANGES=[])
        self.label_space = records[0]["label_space"]

        rng = np.random.default_rng(0)
        crop_size = (np.array(cfg.INPUT.CROP.SIZE) / scale).astype(int)
        crop_height, crop_width = crop_size
        selected_records = subsample_evenly(records, crop_count)
        crop_groups = np.array_split(range(crop_count), len(selected_records))
        self.crops = []
        for record, crop_indices in zip(selected_records, crop_groups, strict=True):
            image, labels = _read_resized_sample(record, cfg)
            max_offsets = np.maximum(labels.shape - crop_size, 0)
            max_crop_count = math.ceil(labels.size / crop_size.prod())
            for _ in crop_indices[:max_crop_count]:
                top, left = rng.integers(max_offsets, endpoint=True)
                crop = np.s_[top : top + crop_height, left : left + crop_width]
                self.crops.append((labels[crop].copy(), image[crop].copy()))

    def compute_confusion_matrix(self, model: object) -> np.ndarray:
        """Return the (K, K + 1) confusion matrix of a model that is in evaluation mode."""
        num_classes = len(self.label_space)
        predictor = Predictor(self.cfg, model, self.label_space)
        confusions = (
            count_confusion(labels, result.labels, num_classes)
            for labels, result in predictor.stream(self.crops)
        )
        return sum_confusions(confusions, num_classes)


def _read_resized_sample(record: Record, cfg: CfgNode) -> tuple[np.ndarray, np.ndarray]:
    """Return the (H, W, C) image and the (H, W) labels of ``record``, at the inference size."""
    image = read_record_image(record, cfg.INPUT.RANGES)
    image = rescale_intensity(image, cfg.INPUT.RANGES)
    image = resize_for_inference(image, cfg)
    height, width = image.shape[:2]
    labels = cv2.resize(read_labels(record), (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
    return image, labels
