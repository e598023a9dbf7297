"""The inference interface of `MultiScaleSegmentor` for any Detectron2 "sem_seg" model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...layers import resize
from ...modeling.meta_arch import apply_flip_tta


class Detectron2ModelAdapter(nn.Module):
    """Wraps a model that maps a list of input dicts to a list of dicts with "sem_seg" logits."""

    task = "sem_seg"
    is_softmax = True

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    @property
    def network(self) -> nn.Module:
        return self

    def forward(self, images: Tensor, size: Sequence[int] | None = None) -> Tensor:
        """Return (N, K, height, width) logits.

        Args:
            images: (N, C, H, W) in 0-255.
            size: the output's (height, width). The default is (H, W).
        """
        height, width = size or images.shape[2:]
        inputs = [{"image": image, "height": height, "width": width} for image in images]
        return torch.stack([output["sem_seg"] for output in self.model(inputs)])

    def predict_logits(self, images: Tensor, scales: Sequence[float], flip: bool) -> Tensor:
        """Return (N, K, H, W) logits with test-time augmentation.

        Args:
            images: (N, C, H, W) in 0-255.
            scales: the resize factors to average over.
            flip: whether to average with the horizontally flipped images.
        """
        output_size = images.shape[2:]

        def average_over_scales(batch: Tensor) -> Tensor:
            logit_sum: Any = 0
            for scale in scales:
                scaled_size = [max(int(length * scale), 1) for length in batch.shape[2:]]
                logit_sum = logit_sum + self(resize(batch.float(), scaled_size), output_size)
            return logit_sum / len(scales)

        return apply_flip_tta(average_over_scales, images, flip)

    def padded_to(self, scales: Sequence[float], flip: bool) -> int:
        """Return 1, since Detectron2 models crop the padding from their output.

        Args:
            scales: unused.
            flip: unused.
        """
        return 1

    def tile_grid(self, scales: Sequence[float]) -> int:
        """Return the tile alignment, which is the backbone's size divisibility at any scale."""
        return max(self.model.backbone.size_divisibility, 1)
