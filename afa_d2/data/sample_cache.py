"""An in-memory cache of decoded samples, at the highest resolution that augmentation needs."""

from typing import Any, NamedTuple

import cv2
import numpy as np

from .augmentation import Augmentation
from .catalog import Record
from .readers.images import load_array
from .readers.rasters import Windowed
from .readers.samples import open_sample
from .resize import resize_image


class DecodedSample(NamedTuple):
    image: np.ndarray | Windowed  # (H, W, C)
    labels: np.ndarray | Windowed  # (H, W)
    scale: float  # of both arrays, relative to the files


class _LocalStore(dict[str, DecodedSample]):
    """A store with the interface of `SharedStore`, for worker threads."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity
        self.used_bytes = 0

    def add(self, key: str, value: Any) -> None:
        sample_bytes = value.image.nbytes + value.labels.nbytes
        if key not in self and self.used_bytes + sample_bytes <= self._capacity:
            self.used_bytes += sample_bytes
            self[key] = value


class SampleCache:
    """Maps a record to its `DecodedSample`, which is identical on a cache hit and on a miss."""

    def __init__(self, augmentation: Augmentation, gigabytes: float, shared: bool = False) -> None:
        """
        Args:
            augmentation: determines how far a sample can be downsampled without losing detail.
            gigabytes: the capacity; 0 disables both caching and downsampling.
            shared: whether worker processes read and fill this one cache.
        """
        self.augmentation = augmentation
        self.is_enabled = gigabytes > 0
        capacity = int(gigabytes * 1e9)
        self.store: Any = _LocalStore(capacity)
        if shared and gigabytes:
            from .shared_store import SharedStore  # requires POSIX

            self.store = SharedStore(capacity)

    def __getitem__(self, record: Record) -> DecodedSample:
        file_name = record["file_name"]
        if sample := self.store.get(file_name):
            return sample
        image, labels = open_sample(record, self.augmentation.ranges)
        scale = self.augmentation.compute_required_scale(labels.shape) if self.is_enabled else 1
        if scale < 1:
            width_height = [max(round(length * scale), 1) for length in labels.shape[::-1]]
            image = resize_image(load_array(image, file_name), width_height)
            labels = cv2.resize(labels[:, :], width_height, interpolation=cv2.INTER_NEAREST_EXACT)
        sample = DecodedSample(image, labels, scale)
        if isinstance(image, np.ndarray) and isinstance(labels, np.ndarray):
            self.store.add(file_name, sample)
        return sample
