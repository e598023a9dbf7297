"""A predictor's forward pass as three modules: preprocessing, the network and postprocessing.

They are traced separately, so that the ONNX backend can run the network alone.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...data.resize import compute_working_size
from ...layers import resize
from ...modeling import MultiScaleSegmentor
from ...utils.constants import MAX_SIDE
from ...utils.errors import UserError
from ..predictor import Predictor
from .antialiasing import MatmulAntialiasingMode

_TRACED_SIZE = (300, 420)
_NOISE_SIZE = (12, 16)


@dataclass(frozen=True)
class ExportOptions:
    """The exported graph's signature. By default it maps "image", (H, W, C), to (K, H, W) logits.

    Attributes:
        batch: take "images", (N, C, H, W) float32, and add a batch axis to the output.
        size: the fixed input (height, width); empty for any size.
        labels: return "labels", (H, W) class indices, instead of logits.
        flip: average with the horizontally flipped image.
    """

    batch: bool = False
    size: Sequence[int] = ()
    labels: bool = False
    flip: bool = False

    def __post_init__(self) -> None:
        if len(self.size) not in (0, 2):
            raise UserError(f"size must be a height and a width, got {tuple(self.size)}.")
        if not all(0 < length <= MAX_SIDE for length in self.size):
            raise UserError(
                f"size must be a height and a width in [1, {MAX_SIDE}], got {tuple(self.size)}."
            )


class ExportGraph(nn.Module):
    """The module that is exported.

    Args:
        predictor: of a `MultiScaleSegmentor`, without an ensemble member. It is not modified.
        options: the graph's signature.

    Attributes:
        predictor: a float32 CPU copy of the argument, which the export is verified against.
    """

    def __init__(self, predictor: Predictor, options: ExportOptions) -> None:
        super().__init__()
        if not isinstance(predictor.model, MultiScaleSegmentor):
            raise UserError(
                "Only the checkpoint of a MultiScaleSegmentor can be exported, got "
                f"{type(predictor.model).__name__}."
            )
        if predictor.ensemble_member:
            raise UserError("An ensemble cannot be exported. Export each checkpoint separately.")
        if options.labels and predictor.task == "boundary":
            raise UserError("A boundary model outputs probabilities. Export it without --labels.")
        cfg = predictor.cfg.clone()
        cfg.TEST.FLIP = options.flip
        model = copy.deepcopy(predictor.model).cpu()
        model.precision = "float32"
        model.compiler = None
        self.predictor = Predictor(cfg, model, predictor.label_space)
        self.options = options
        self.input_name = "images" if options.batch else "image"
        self.output_name = "labels" if options.labels else predictor.task
        # The names of the submodules are stored in exported programs.
        self.prepare = _Preprocessing(self.predictor, options)
        self.network = _Network(self.predictor)
        self.finish = _Postprocessing(self.predictor, options)
        self.eval().requires_grad_(False)

    def forward(self, image: Tensor) -> Tensor:
        pixels = self.prepare(image)
        return self.finish(self.network(pixels), pixels, image)

    def generate_example_images(self, size: Sequence[int] = (), image_count: int = 2) -> np.ndarray:
        """Return (image_count, H, W, C) images of smooth, seeded noise in the model's input units.

        Args:
            size: (H, W), unless the graph has a fixed size. The default is the traced size.
            image_count: the batch size.
        """
        height, width = self.options.size or size or _TRACED_SIZE
        noise_shape = (image_count, self.predictor.channels, *_NOISE_SIZE)
        noise = np.random.default_rng(0).integers(256, size=noise_shape, dtype=np.uint8)
        images = np.stack(
            [np.dstack([cv2.resize(band, (width, height)) for band in bands]) for bands in noise]
        )
        if not self.predictor.ranges:
            return images
        low, high = np.array(self.predictor.ranges).T
        return (low + images / 255 * (high - low)).astype(np.float32)

    def convert_to_input(self, images: np.ndarray) -> np.ndarray:
        """Convert (N, H, W, C) images to the graph's input: a batch, or else the first image."""
        if self.options.batch:
            return np.ascontiguousarray(np.moveaxis(images, 3, 1), np.float32)
        return images[0]

    def get_dynamic_axes(self, tensor: Tensor) -> dict[int, Any]:
        """Return the ``dynamic_shapes`` entry for an (H, W, C) or (N, C, h, w) tensor."""
        axes = [0] if self.options.batch else []
        if not self.options.size:
            axes += [2, 3] if tensor.ndim == 4 else [0, 1]
        return dict.fromkeys(axes, torch.export.Dim.DYNAMIC)


class _Preprocessing(nn.Module):
    """Maps the graph's input to (N, C, h, w) in 0-255, at the working size."""

    def __init__(self, predictor: Predictor, options: ExportOptions) -> None:
        super().__init__()
        self.min_size = predictor.cfg.INPUT.MIN_SIZE_TEST
        self.max_size = predictor.cfg.INPUT.MAX_SIZE_TEST
        self.ranges = torch.tensor(predictor.ranges, dtype=torch.float32)
        self.options = options

    def forward(self, image: Tensor) -> Tensor:
        pixels = image.clone() if self.options.batch else image.float().permute(2, 0, 1)[None]
        if len(self.ranges):
            low, high = self.ranges.T[..., None, None]
            rescaled = ((pixels - low) * (255 / (high - low))).clamp(0, 255)
            pixels = torch.where(pixels.isnan(), 0, rescaled)
        if not self.min_size:
            return pixels
        size = compute_working_size(
            pixels.shape[2:], self.min_size, self.max_size, torch.sym_min, torch.sym_max
        )
        return F.interpolate(pixels, size, mode="bilinear", antialias=True)


class _Network(nn.Module):
    """Maps (N, C, h, w) in 0-255 to low-resolution logits, with test-time augmentation."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.model = predictor.model
        self.test_cfg = predictor.cfg.TEST
        self.is_bgr = predictor.cfg.INPUT.FORMAT == "BGR"

    def forward(self, pixels: Tensor) -> Tensor:
        if self.is_bgr:
            pixels = pixels.flip(1)
        with MatmulAntialiasingMode():
            return self.model.predict_logits(pixels, self.test_cfg.SCALES, self.test_cfg.FLIP)


class _Postprocessing(nn.Module):
    """Crops the padding from the network's output, and upsamples it to the input size."""

    def __init__(self, predictor: Predictor, options: ExportOptions) -> None:
        super().__init__()
        self.options = options
        self.task = predictor.task
        self.padding_multiple = predictor.backend.padding_multiple
        self.is_resized = bool(predictor.cfg.INPUT.MIN_SIZE_TEST)
        self.label_dtype = torch.uint8 if predictor.label_space.dtype == np.uint8 else torch.int32

    def forward(self, logits: Tensor, pixels: Tensor, image: Tensor) -> Tensor:
        """Return the graph's output.

        Args:
            logits: the network's (N, K, h', w') output.
            pixels: the network's (N, C, h, w) input. Only its shape is used.
            image: the graph's input. Only its shape is used.
        """
        image_size = image.shape[2:] if self.options.batch else image.shape[:2]
        working_size = pixels.shape[2:]
        multiple = self.padding_multiple
        if multiple > 1:
            height, width = working_size
            padded_size = [
                (length + multiple - 1) // multiple * multiple for length in working_size
            ]
            logits = resize(logits, padded_size).narrow(2, 0, height).narrow(3, 0, width)
        if self.options.labels:
            output = self._compute_labels(logits, image_size, working_size)
        else:
            output = resize(logits, image_size)
            if self.task == "boundary":
                output = output[:, 0]
        return output if self.options.batch else output[0]

    def _compute_labels(
        self, logits: Tensor, image_size: Sequence[int], working_size: Sequence[int]
    ) -> Tensor:
        # Beyond twice the working size, one label map is upsampled instead of K logit maps.
        argmax_size = [
            torch.sym_min(image_length, 2 * working_length)
            for image_length, working_length in zip(image_size, working_size, strict=True)
        ]
        labels = resize(logits, argmax_size).argmax(1, keepdim=True)
        if self.is_resized:
            labels = F.interpolate(labels.float(), tuple(image_size), mode="nearest-exact")
        return labels[:, 0].to(self.label_dtype)
