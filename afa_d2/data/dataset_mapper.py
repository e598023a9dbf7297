"""Mapping a dataset record to the model's training input."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode

from ..config.defaults import META_ARCHITECTURE
from .augmentation import Augmentation, CropGeometry
from .catalog import Record
from .sample_cache import SampleCache


class TrainMapper:
    """Reads, validates and augments a record from `load_records`."""

    def __init__(self, cfg: CfgNode, shared_cache: bool = False) -> None:
        """
        Args:
            cfg: the training config.
            shared_cache: whether worker processes share the cache of decoded samples.
        """
        self.augmentation = Augmentation.from_config(cfg)
        self.sample_cache = SampleCache(self.augmentation, cfg.DATALOADER.DECODED_GB, shared_cache)
        self.channel_order = cfg.INPUT.FORMAT
        self.ignore_value = cfg.MODEL.SEM_SEG_HEAD.IGNORE_VALUE
        # Detectron2's models expect int64 labels; `MultiScaleSegmentor` casts them on the device.
        self.needs_int64 = cfg.MODEL.META_ARCHITECTURE != META_ARCHITECTURE

    def __call__(
        self,
        record: Record,
        rng: np.random.Generator | None = None,
        centroid: Sequence[int] | None = None,
    ) -> dict[str, Any]:
        """Return one augmented crop.

        Args:
            record: from `load_records`.
            rng: the source of all randomness; unseeded by default.
            centroid: a (row, column) of the stored image that the crop must contain.

        Returns:
            "file_name"; "image", (C, H, W) in 0-255; "sem_seg", (H, W) class indices; and
            "to_image", the (2, 3) matrix with which `affine_grid` samples this crop from the image.
        """
        image, labels, scale = self.sample_cache[record]
        if centroid:
            centroid = [int(coordinate * scale) for coordinate in centroid]
        ignore_label = record["label_space"].ignore
        rng = rng or np.random.default_rng()
        crop_geometry = self.augmentation.sample_geometry(labels.shape, rng, centroid)
        to_image = _normalize_affine(crop_geometry, labels.shape)
        image, labels = self.augmentation(image, labels, ignore_label, rng, crop_geometry)
        if labels.dtype != np.uint8 or ignore_label != self.ignore_value:
            labels = np.where(labels == ignore_label, self.ignore_value, labels.astype(np.int32))
        if self.needs_int64:
            labels = labels.astype(np.int64)
        return {
            "file_name": record["file_name"],
            "image": convert_to_tensor(image, self.channel_order),
            "sem_seg": torch.from_numpy(labels),
            "to_image": to_image.tolist(),
        }


def convert_to_tensor(image: np.ndarray, channel_order: str) -> torch.Tensor:
    """Return ``image`` as a (..., C, H, W) tensor.

    Args:
        image: (..., H, W, C), in RGB order.
        channel_order: ``INPUT.FORMAT``.
    """
    if channel_order != "RGB":
        image = image[..., ::-1]
    image = np.require(image, requirements=["C_CONTIGUOUS", "WRITEABLE"])
    return torch.from_numpy(image).movedim(-1, -3)


def _normalize_affine(crop_geometry: CropGeometry, image_size: Sequence[int]) -> np.ndarray:
    """Return the (2, 3) crop-to-image map in the [-1, 1] coordinates of `affine_grid`."""
    crop_to_source = np.vstack([crop_geometry.crop_to_source, (0, 0, 1)])
    crop_to_grid = np.linalg.solve(_build_grid_to_pixels(image_size), crop_to_source)
    return (crop_to_grid @ _build_grid_to_pixels(crop_geometry.crop_size))[:2]


def _build_grid_to_pixels(size: Sequence[int]) -> np.ndarray:
    """Return the (3, 3) map from (x, y) in [-1, 1] to the pixels of an image of (H, W) ``size``."""
    height, width = size
    return np.array([[width, 0, width - 1], [0, height, height - 1], [0, 0, 2]]) / 2
