"""A trained model as a teacher: its logits and its deepest features."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from torch import Tensor, nn

from ..checkpoint.format import Checkpoint
from ..checkpoint.loading import check_classes, load_model, read_trained_checkpoint
from ..config.defaults import META_ARCHITECTURE
from ..data import get_label_space
from ..data.resize import compute_working_size
from ..inference.backends.onnx import is_exported
from ..layers import resize
from ..modeling.heads.distillation import FEATURE_WIDTH
from ..utils.errors import UserError

# The students' strides, for the logits and for the features.
_STRIDES = (4, 16)


def read_teacher(weights: str) -> Checkpoint:
    if is_exported(weights):
        raise UserError(f"{weights} is exported. Give the checkpoint that it was made from.")
    checkpoint = read_trained_checkpoint(weights)
    model_cfg = checkpoint.config().MODEL
    if model_cfg.TASK != "sem_seg":
        raise UserError(f"A teacher needs MODEL.TASK sem_seg, but {weights} has {model_cfg.TASK}.")
    if model_cfg.META_ARCHITECTURE != META_ARCHITECTURE:
        raise UserError(
            f"A teacher needs MODEL.META_ARCHITECTURE {META_ARCHITECTURE}, but {weights} has "
            f"{model_cfg.META_ARCHITECTURE}."
        )
    return checkpoint


class TeacherOutput(NamedTuple):
    """(K, h, w) and (`FEATURE_WIDTH`, h', w') float16 maps, each of which spans one image."""

    logits: Tensor
    features: Tensor

    def warp_to_crop(
        self, crop_to_image: Sequence[Sequence[float]], crop_size: Sequence[int]
    ) -> "TeacherOutput":
        """Resample both maps for an augmented crop, with zeros outside the image.

        Args:
            crop_to_image: (2, 3), in `affine_grid`'s normalized coordinates, from `TrainMapper`.
            crop_size: the height and width in pixels.
        """
        affine = self.logits.new_tensor([crop_to_image], dtype=torch.float32)

        def warp_map(source: Tensor, size: list[int]) -> Tensor:
            grid = F.affine_grid(affine, [1, len(source), *size], align_corners=False)
            warped = F.grid_sample(source[None].float(), grid, "bilinear", "border", False)[0]
            return (warped * (grid.abs() < 1).all(3)).half()

        return TeacherOutput(*map(warp_map, self, _compute_map_sizes(crop_size)))


class Teacher:
    """``DISTILL.TEACHER``, for the student that ``cfg`` describes."""

    def __init__(self, cfg: CfgNode) -> None:
        checkpoint = read_teacher(cfg.DISTILL.TEACHER)
        check_classes(checkpoint, get_label_space(cfg.DATASETS.TRAIN[0]))
        opts = ["MODEL.DEVICE", cfg.MODEL.DEVICE, "MODEL.PRECISION", cfg.MODEL.PRECISION]
        self.cfg = checkpoint.config(opts)
        if self.cfg.INPUT.RANGES != cfg.INPUT.RANGES:
            raise UserError(
                f"INPUT.RANGES mismatch: teacher {checkpoint.path} expects "
                f"{self.cfg.INPUT.RANGES}, but the dataset has {cfg.INPUT.RANGES}. Use a teacher "
                "trained on the same bands and value ranges."
            )
        self.model = load_model(self.cfg, checkpoint)
        self.reverses_channels = self.cfg.INPUT.FORMAT != cfg.INPUT.FORMAT
        levels = self.model.backbone.output_shape()
        deepest = sorted(levels, key=lambda name: levels[name].stride)[-1]
        self._features: list[Tensor] = []
        self.model.neck.register_forward_pre_hook(
            lambda _, inputs: self._features.append(inputs[0][deepest])
        )
        # A random orthogonal projection approximately preserves the angles between features.
        projection = torch.empty(FEATURE_WIDTH, levels[deepest].channels, 1, 1)
        nn.init.orthogonal_(projection, generator=torch.Generator().manual_seed(0))
        self._projection = projection.to(self.model.device)

    def compute_input_size(self, image_size: Sequence[int]) -> list[int]:
        """Return the height and width at which the teacher predicts a whole image."""
        input_cfg, scales = self.cfg.INPUT, self.cfg.TEST.SCALES
        size = compute_working_size(image_size, input_cfg.MIN_SIZE_TEST, input_cfg.MAX_SIZE_TEST)
        scale = scales[0] if len(scales) == 1 else 1
        return [math.ceil(side * scale) for side in size]

    @torch.no_grad()
    def __call__(self, images: Tensor) -> list[TeacherOutput]:
        """``images`` is (N, C, H, W) in 0-255, in the student's channel order."""
        logits_size, features_size = _compute_map_sizes(images.shape[2:])
        images = images.to(self.model.device, non_blocking=True).float()
        if self.reverses_channels:
            images = images.flip(1)
        # Stretched rather than padded, so that the maps span exactly the image.
        multiple = self.model.tile_grid([1.0])
        images = resize(images, [max(round(x / multiple), 1) * multiple for x in images.shape[2:]])
        logits = self.model.predict_logits(images, [1.0], False)
        features = F.normalize(F.conv2d(self._features.pop().float(), self._projection))
        logits = resize(logits, logits_size).half()
        features = resize(features, features_size).half()
        return list(map(TeacherOutput, logits, features))


def _compute_map_sizes(image_size: Sequence[int]) -> list[list[int]]:
    return [[math.ceil(side / stride) for side in image_size] for stride in _STRIDES]
