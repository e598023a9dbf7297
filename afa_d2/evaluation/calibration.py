"""Calibration images for INT8 quantization, and held-out samples that measure its accuracy."""

import logging
from pathlib import Path

import numpy as np

from ..data import load_records
from ..data.file_matching import walk_files
from ..data.formats.detection import NoLabels
from ..data.formats.registration import FOLDER_PREFIX, invalidate_dataset_cache, register_directory
from ..data.label_space import require_same_classes
from ..data.readers.images import load_array, open_image
from ..data.readers.rasters import Windowed
from ..data.readers.samples import open_sample
from ..inference.export.quantization import center_crop
from ..inference.predictor import Predictor
from ..utils.errors import UserError
from ..utils.sequences import subsample_evenly
from .confusion_matrix import count_confusion, nanmean, sum_confusions
from .segmentation import compute_class_metrics

logger = logging.getLogger(__name__)

_MAX_CALIBRATION_IMAGES = 8
_MAX_VALIDATION_IMAGES = 32
_CROP_SIZE = 1024  # Only the centre of a larger image, such as an orthomosaic, is read.
_ROWS_PER_CHUNK = 64  # Limits the memory of the upsampled logits.


class CalibrationSet:
    """Calibration images, and a disjoint set of validation samples.

    A labelled dataset provides them from its train and val splits. For a directory of unlabelled
    images, pseudo-labels are sampled from the model's probabilities, so that a changed prediction
    is penalised in proportion to the model's confidence.

    Args:
        directory: a dataset's root, or a directory of images.
        predictor: the float32 model.

    Attributes:
        calibration: the (H, W, C) calibration images.
        examples: the validation samples, each an (H, W, C) image and its (H, W) labels.
    """

    def __init__(self, directory: Path, predictor: Predictor) -> None:
        if not (directory.is_dir() or directory.suffix.lower() in (".yaml", ".yml")):
            raise UserError(
                f"The calibration data {directory} is not a directory. Pass a dataset's root or "
                "a directory of images."
            )
        self.predictor = predictor
        self.calibration_images: list[np.ndarray] = []
        self.validation_samples: list[tuple[np.ndarray, np.ndarray]] = []
        invalidate_dataset_cache(directory)
        try:
            name_suffix = register_directory(directory)
        except NoLabels:
            self._load_unlabelled_images(directory)
        else:
            self._load_labelled_splits(name_suffix)

    def compute_miou(self, predictor: Predictor) -> float:
        """Return the mIoU of ``predictor`` on the validation samples, in percent."""
        num_classes = len(predictor.label_space)
        results = predictor.stream((labels, image) for image, labels in self.validation_samples)
        confusions = (
            count_confusion(labels, result.labels, num_classes) for labels, result in results
        )
        matrix = sum_confusions(confusions, num_classes)
        return nanmean(compute_class_metrics(matrix)["IoU"])

    def _load_labelled_splits(self, name_suffix: str) -> None:
        train_records = load_records(f"{FOLDER_PREFIX}train{name_suffix}")
        val_records = load_records(f"{FOLDER_PREFIX}val{name_suffix}")
        dataset_class_names = val_records[0]["label_space"].names
        require_same_classes(self.predictor.label_space.names, dataset_class_names, "The model")
        for record in subsample_evenly(train_records, _MAX_CALIBRATION_IMAGES):
            image, _ = open_sample(record, self.predictor.ranges)
            self.calibration_images.append(self._load_crop(image))
        for record in subsample_evenly(val_records, _MAX_VALIDATION_IMAGES):
            image, labels = open_sample(record, self.predictor.ranges)
            self.validation_samples.append((self._load_crop(image), self._load_crop(labels)))
        logger.info(
            "Measuring INT8 accuracy on %d validation images.", len(self.validation_samples)
        )

    def _load_unlabelled_images(self, directory: Path) -> None:
        max_image_count = _MAX_CALIBRATION_IMAGES + _MAX_VALIDATION_IMAGES
        paths = subsample_evenly(list(walk_files(directory)), max_image_count)
        if len(paths) < 2:
            raise UserError(
                "INT8 quantization needs at least 2 images, for calibration and for validation, "
                f"but {directory} holds {len(paths)} images. Pass the dataset's root."
            )
        calibration_paths = subsample_evenly(paths[::2], _MAX_CALIBRATION_IMAGES)
        images = {path: self._load_crop(open_image(path, self.predictor.ranges)) for path in paths}
        self.calibration_images = [images.pop(path) for path in calibration_paths]
        self.validation_samples = [
            (image, self._sample_pseudo_labels(image)) for image in images.values()
        ]
        logger.info(
            "%s has no labels, so INT8 accuracy is measured against the float32 model's "
            "probabilities on %d images.",
            directory,
            len(self.validation_samples),
        )

    def _sample_pseudo_labels(self, image: np.ndarray) -> np.ndarray:
        """Sample (H, W) labels from the model's output distribution for an (H, W, C) image."""
        rng = np.random.default_rng(0)
        labels = np.empty(image.shape[:2], np.uint16)
        for window, logits in self.predictor.predict_tiles(image):
            for top in range(0, logits.size[0], _ROWS_PER_CHUNK):
                rows = slice(top, top + _ROWS_PER_CHUNK)
                output = np.asarray(logits[rows, :].upsample())
                if self.predictor.task == "boundary":
                    sampled_labels = rng.random(output.shape[1:]) < output[0]
                else:  # The Gumbel-max trick samples from the softmax.
                    sampled_labels = (output + rng.gumbel(size=output.shape)).argmax(axis=0)
                labels[window][rows] = sampled_labels
        return labels

    def _load_crop(self, pixels: np.ndarray | Windowed) -> np.ndarray:
        """Load the centre crop, or the full image if the model resizes its input."""
        if self.predictor.cfg.INPUT.MIN_SIZE_TEST:
            return load_array(pixels, "An image")
        return center_crop(pixels, (_CROP_SIZE, _CROP_SIZE))
