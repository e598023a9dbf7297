"""The interface between the predictor and the library that runs the network."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..logits import Array, Logits


class InferenceBackend(ABC):
    """Runs a network on preprocessed images.

    Attributes:
        task: "sem_seg" or "boundary".
        channels: the number of input channels.
        is_softmax: whether the loss trained the softmax of the logits, not their sigmoid.
        tile_alignment: tiles that start at multiples of this share the whole image's feature grid.
        padding_multiple: the output covers the input after padding to a multiple of this.
        gpu_memory_bytes: the total memory of the GPU that runs the network; 0 on a CPU.
        fixed_size: the only input (height, width) that the network accepts; empty for any size.
        network: the plain PyTorch module.
    """

    task: str
    channels: int
    is_softmax: bool
    tile_alignment: int
    padding_multiple: int
    gpu_memory_bytes = 0
    fixed_size: Sequence[int] = ()
    network: Any

    @abstractmethod
    def predict_logits(self, images: np.ndarray) -> Sequence[Array]:
        """Map (N, h, w, C) images in 0-255, RGB if in color, to each one's `Logits.values`."""

    @abstractmethod
    def compute_digest(self) -> str:
        """Hash the weights."""

    def create_zero_logits(self, class_count: int) -> Array:
        """Return (class_count, 1, 1) zeros of the array type and device of `predict_logits`."""
        return np.zeros((class_count, 1, 1), np.float32)

    def predict_batch(self, images: np.ndarray, original_size: Sequence[int]) -> list[Logits]:
        """Return each image's logits, mapped to its size before resizing.

        Args:
            images: (N, h, w, C) in 0-255, at the working size.
            original_size: (H, W) before resizing.
        """
        working_size = images.shape[1:3]
        input_size = self.fixed_size or working_size
        padded_size = [length + -length % self.padding_multiple for length in input_size]
        valid_fractions = [
            length / padded_length
            for length, padded_length in zip(working_size, padded_size, strict=True)
        ]
        outputs = self.predict_logits(images)
        return [Logits.from_values(values, original_size, valid_fractions) for values in outputs]
