"""The PyTorch backend, for `MultiScaleSegmentor` or any Detectron2 model that outputs "sem_seg"."""

from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.evaluation import inference_context
from torch import Tensor

from ...checkpoint.format import compute_weights_digest
from ...data.dataset_mapper import convert_to_tensor
from ...modeling import MultiScaleSegmentor
from .base import InferenceBackend
from .detectron2_adapter import Detectron2ModelAdapter


class PyTorchBackend(InferenceBackend):
    """Runs a model on its current device.

    Args:
        cfg: provides INPUT.FORMAT, TEST.SCALES and TEST.FLIP, which are read on every call.
        model: a Detectron2 meta-architecture.
    """

    def __init__(self, cfg: CfgNode, model: Any) -> None:
        self.cfg = cfg
        self.model = model
        is_afa_model = isinstance(model, MultiScaleSegmentor)
        self._segmentor = model if is_afa_model else Detectron2ModelAdapter(model)
        self.network = self._segmentor.network
        self.task = self._segmentor.task
        self.is_softmax = self._segmentor.is_softmax
        self.channels = len(model.pixel_mean)

    @property
    def tile_alignment(self) -> int:  # type: ignore[override]
        return self._segmentor.tile_grid(self.cfg.TEST.SCALES)

    @property
    def padding_multiple(self) -> int:  # type: ignore[override]
        return self._segmentor.padded_to(self.cfg.TEST.SCALES, self.cfg.TEST.FLIP)

    @property
    def gpu_memory_bytes(self) -> int:  # type: ignore[override]
        device = self.model.device
        return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0

    @torch.no_grad()
    def predict_logits(self, images: np.ndarray) -> Tensor:  # type: ignore[override]
        pixels = convert_to_tensor(images, self.cfg.INPUT.FORMAT)
        # inference_context resets the mode of every submodule, which a caller may have set.
        with inference_context(self.model) if self.model.training else nullcontext():
            return self._segmentor.predict_logits(pixels, self.cfg.TEST.SCALES, self.cfg.TEST.FLIP)

    def create_zero_logits(self, class_count: int) -> Tensor:
        return torch.zeros(class_count, 1, 1, device=self.model.device)

    def compute_digest(self) -> str:
        return compute_weights_digest(self.model)
