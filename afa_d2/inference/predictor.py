"""The predictor: resizing, batching, tiling and ensembling around an inference backend."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from os import PathLike
from typing import Any, TypeVar, overload

import numpy as np
from PIL import Image

from ..data import LabelSpace
from ..data.label_space import require_same_classes
from ..data.readers.images import (
    Ranges,
    convert_to_image,
    convert_to_rgb,
    mask_missing_pixels,
    rescale_intensity,
)
from ..data.readers.units import check_units
from ..data.resize import resize_for_inference
from ..utils.errors import UserError
from ..utils.file_io import compute_digest
from .backends.base import InferenceBackend
from .logits import Array, Logits, Window, stack_arrays
from .results import Result
from .sliding_window import predict_sliding_window

Key = TypeVar("Key")
ImageLike = str | PathLike[str] | Image.Image | np.ndarray

# Peak memory of DLA-X-102 per pixel of the largest test scale, and of the output per logit.
_BYTES_PER_SCALED_PIXEL = 400
_BYTES_PER_LOGIT = 12
# The memory budget for an untiled image on a CPU, which fits Cityscapes at scale 2. On a GPU the
# budget is half of the device memory.
_CPU_BYTES = 4e9
# An image that needs tiling takes much memory itself, so a tile gets this fraction of the budget.
_TILE_MEMORY_FRACTION = 0.275
_TILE_SIZE_MULTIPLE = 128
# Images of equal shape are batched up to this many pixels. Larger batches are no faster on a CPU.
_CPU_BATCH_PIXELS = 1 << 18
_GPU_BATCH_PIXELS = 1 << 22
# For the batch size, a smaller height or width counts as this.
_MIN_INPUT_SIZE = 64
# With at most this many logits per pixel, a result keeps them and computes its confidence lazily.
_MAX_RETAINED_LOGITS_PER_PIXEL = 2
_FULL_WINDOW = (slice(None), slice(None))


class Predictor:
    """Runs a trained model on images of any size. `afa_d2.load` returns one.

    Args:
        cfg: the model's config.
        model: a Detectron2 model, or the `InferenceBackend` of an exported one.
        label_space: the classes that the model predicts.
        ensemble_member: a second predictor, whose output is averaged with this one's. Each input
            image then has the ensemble member's channels after this model's.
    """

    def __init__(
        self,
        cfg: Any,
        model: Any,
        label_space: LabelSpace,
        ensemble_member: "Predictor | None" = None,
    ) -> None:
        tile_size = cfg.TEST.TILE_SIZE
        if tile_size and tile_size < _TILE_SIZE_MULTIPLE:
            raise UserError(
                f"TEST.TILE_SIZE must be 0 (automatic) or at least {_TILE_SIZE_MULTIPLE}, "
                f"got {tile_size}."
            )
        if ensemble_member:
            require_same_classes(ensemble_member.class_names, label_space.names, "The partner")
        self.cfg = cfg
        self.model = model
        self.label_space: LabelSpace = label_space
        self.ensemble_member = ensemble_member
        self.backend = _build_backend(cfg, model)

    @property
    def network(self) -> Any:
        """The plain module from (N, C, H, W) pixels in 0-255 to (N, K, H, W) logits."""
        return self.backend.network

    @property
    def class_names(self) -> list[str]:
        return list(self.label_space.names)

    @property
    def task(self) -> str:
        """Either "sem_seg" or "boundary"."""
        return self.backend.task

    @property
    def channels(self) -> int:
        """The number of input channels, without those of the ensemble member."""
        return self.backend.channels

    @property
    def ranges(self) -> Ranges:
        """For each band, the values that are rescaled to 0 and 255. Empty for an RGB model."""
        return self.cfg.INPUT.RANGES

    @overload
    def __call__(self, images: ImageLike) -> Result: ...
    @overload
    def __call__(self, images: list[Any] | tuple[Any, ...]) -> list[Result]: ...
    def __call__(self, images: Any) -> Result | list[Result]:
        """Predict one image, or each image of a list.

        A pixel that is masked, NaN or a TIFF's no-data value in every band gets no class; see
        `Result`.

        Args:
            images: a path, a PIL image, an (H, W, 3) uint8 RGB array, or a list of those. A model
                that was trained on bands takes (H, W, bands) arrays in the bands' units.
        """
        is_single = isinstance(images, str | bytes | Mapping) or hasattr(images, "shape")
        if is_single or not isinstance(images, Iterable):
            return self([images])[0]  # type: ignore[list-item]
        arrays = enumerate(map(self._convert_input, images))
        return [result for _, result in self.stream(arrays, confidence=True)]

    def stream(
        self, images: Iterable[tuple[Key, np.ndarray]], confidence: bool = False
    ) -> Iterator[tuple[Key, Result]]:
        """Predict images lazily and in order, batching consecutive ones of equal shape.

        Args:
            images: pairs of any key and an (H, W, C) array. Only a masked array has no-data pixels.
            confidence: whether the results provide `Result.confidence`.

        Yields:
            Each key with its result, which may share memory with the input array.
        """
        for batch in self._iterate_batches(images):
            tiles_per_image: list[Iterable[tuple[Window, Logits]]]
            if len(batch) > 1:
                outputs = self.predict_logits(np.stack([image for _, image in batch]))
                tiles_per_image = [[(_FULL_WINDOW, logits)] for logits in outputs]
            else:
                _, image = batch[0]
                tiles_per_image = [self.predict_tiles(image)]
            for (key, image), tiles in zip(batch, tiles_per_image, strict=True):
                result = self._build_result(image, tiles, confidence)
                if np.ma.is_masked(image):
                    result.mark_no_data(np.ma.getmaskarray(image).all(2))
                yield key, result
            del batch, image, result  # free a large image before the next is read

    def predict_tiles(self, image: np.ndarray) -> Iterator[tuple[Window, Logits]]:
        """Yield windows that partition an (H, W, C) image, each with its logits."""
        height, width = image.shape[:2]
        return predict_sliding_window(
            lambda tile: self.predict_logits(tile[None])[0],
            image,
            tile_size=self.compute_tile_size(height, width),
            alignment=self.backend.tile_alignment,
        )

    def predict_logits(self, images: np.ndarray) -> list[Logits]:
        """Return the logits of each of the (N, H, W, C) images, without tiling."""
        outputs = self.backend.predict_batch(self.preprocess_images(images), images.shape[1:3])
        if not self.ensemble_member:
            return outputs
        member_outputs = self.ensemble_member.predict_logits(images[..., self.channels :])
        pairs = zip(outputs, member_outputs, strict=True)
        return [Logits.from_values(first.average_with(second)) for first, second in pairs]

    def predict_upsampled_logits(self, images: np.ndarray) -> Array:
        """Map (N, H, W, C) images to (N, K, H, W) logits or (N, 1, H, W) edge probabilities."""
        return stack_arrays([logits.upsample() for logits in self.predict_logits(images)])

    def preprocess_images(self, images: np.ndarray) -> np.ndarray:
        """Map (N, H, W, C) images to the backend's input: in 0-255, at the working size."""
        rescaled = self.rescale_channels(images)
        if not self.cfg.INPUT.MIN_SIZE_TEST:
            return rescaled
        max_size = self.backend.fixed_size
        return np.stack([resize_for_inference(image, self.cfg, max_size) for image in rescaled])

    def compute_tile_size(self, height: int, width: int) -> int:
        """Return the tile size for an image. At ``max(height, width)`` or more it is not tiled.

        Args:
            height: of the image, in pixels.
            width: of the image, in pixels.
        """
        untiled_size = max(height, width)
        if self.cfg.INPUT.MIN_SIZE_TEST:  # the whole image is resized to the working size
            return untiled_size
        if self.backend.fixed_size:
            fixed_height, fixed_width = self.backend.fixed_size
            if height <= fixed_height and width <= fixed_width:
                return untiled_size
            return min(fixed_height, fixed_width)
        if self.cfg.TEST.TILE_SIZE:
            return self.cfg.TEST.TILE_SIZE
        max_pixels = self._estimate_max_pixels()
        padded_height = height + -height % _TILE_SIZE_MULTIPLE
        padded_width = width + -width % _TILE_SIZE_MULTIPLE
        if padded_height * padded_width <= max_pixels:
            return untiled_size
        max_tile_size = int(math.sqrt(_TILE_MEMORY_FRACTION * max_pixels))
        return max(max_tile_size // _TILE_SIZE_MULTIPLE, 2) * _TILE_SIZE_MULTIPLE

    def rescale_channels(self, images: np.ndarray) -> np.ndarray:
        """Return this model's channels of (..., C) images, rescaled to 0-255."""
        return rescale_intensity(np.asarray(images)[..., : self.channels], self.ranges)

    def convert_to_rgb(self, image: np.ndarray) -> np.ndarray:
        """Convert an (H, W, C) image to (H, W, 3) uint8 for visualization."""
        return convert_to_rgb(self.rescale_channels(image))

    def compute_digest(self) -> str:
        """Hash everything that a result depends on, except the image."""
        model_keys = ("PRECISION", "PIXEL_MEAN", "PIXEL_STD", "SEM_SEG_HEAD")
        model_settings = [self.cfg.MODEL.get(key) for key in model_keys]
        settings = json.dumps([self.cfg.INPUT, self.cfg.TEST, *model_settings], sort_keys=True)
        member_digest = self.ensemble_member.compute_digest() if self.ensemble_member else None
        return compute_digest(
            [self.backend.compute_digest(), settings, self.label_space, member_digest]
        )

    def _convert_input(self, source: Any) -> np.ndarray:
        if not self.ensemble_member:
            return convert_to_image(source, self.ranges)
        channel_count = self.channels + self.ensemble_member.channels
        expected = f"With an ensemble member, an image must be an (H, W, {channel_count}) array"
        if not isinstance(source, np.ndarray):
            raise UserError(f"{expected}, got {type(source).__name__}.")
        if source.shape[2:] != (channel_count,):
            raise UserError(f"{expected}, got shape {source.shape}.")
        primary_image = source[..., : self.channels]
        member_image = source[..., self.channels :]
        check_units(primary_image, self.ranges, "The array")
        check_units(
            member_image, self.ensemble_member.ranges, "The ensemble member's part of the array"
        )
        is_missing = np.ma.getmaskarray(primary_image).all(2)
        return mask_missing_pixels(np.array(source), is_missing)

    def _estimate_max_pixels(self) -> float:
        """Return how many input pixels fit in the memory budget of one forward pass."""
        gpu_bytes = self.backend.gpu_memory_bytes
        budget_bytes = gpu_bytes / 2 if gpu_bytes else _CPU_BYTES
        network_bytes = _BYTES_PER_SCALED_PIXEL * max(self.cfg.TEST.SCALES) ** 2
        output_bytes = _BYTES_PER_LOGIT * len(self.label_space)
        return budget_bytes / (network_bytes + output_bytes)

    def _iterate_batches(
        self, images: Iterable[tuple[Key, np.ndarray]]
    ) -> Iterator[list[tuple[Key, np.ndarray]]]:
        """Group consecutive images of equal shape. An image that needs tiling is a batch of one."""
        max_pixels = _GPU_BATCH_PIXELS if self.backend.gpu_memory_bytes else _CPU_BATCH_PIXELS
        max_pixels = min(max_pixels, int(self._estimate_max_pixels()))
        min_size = max(self.cfg.INPUT.MIN_SIZE_TEST, _MIN_INPUT_SIZE)
        batch: list[tuple[Key, np.ndarray]] = []
        for key, image in images:
            if batch and image.shape != batch[0][1].shape:
                yield batch
                batch = []
            batch.append((key, image))
            height, width = image.shape[:2]
            del image  # free a large image before the next is read
            pixel_count = max(height, min_size) * max(width, min_size)
            is_full = (len(batch) + 1) * pixel_count > max_pixels
            if is_full or self.compute_tile_size(height, width) < max(height, width):
                yield batch
                batch = []
        if batch:
            yield batch

    def _build_result(
        self, image: np.ndarray, tiles: Iterable[tuple[Window, Logits]], with_confidence: bool
    ) -> Result:
        size = image.shape[:2]
        rgb_image = self.convert_to_rgb(image)
        if self.task == "boundary":
            probabilities = np.empty(size, np.float32)
            for window, logits in tiles:
                probabilities[window] = logits.compute_edge_probabilities()
            is_edge = probabilities >= 0.5
            return Result(
                rgb_image, is_edge.view(np.uint8), self.label_space, boundary=probabilities
            )

        labels = np.empty(size, self.label_space.dtype)
        confidence: Any = np.empty(size, np.uint16) if with_confidence else None
        for window, logits in tiles:
            labels[window] = logits.compute_labels(self.label_space)
            if not with_confidence:
                continue
            logit_count = math.prod(logits.values.shape)
            is_small = logit_count <= _MAX_RETAINED_LOGITS_PER_PIXEL * labels.size
            if logits.size == size and is_small and logits.is_on_cpu:
                confidence = partial(logits.compute_confidence, self.backend.is_softmax)
            else:
                confidence[window] = logits.compute_confidence(self.backend.is_softmax)
        return Result(rgb_image, labels, self.label_space, lazy_confidence=confidence)


def _build_backend(cfg: Any, model: Any) -> InferenceBackend:
    if isinstance(model, InferenceBackend):
        return model
    from .backends.pytorch import PyTorchBackend  # ONNX inference runs without PyTorch

    return PyTorchBackend(cfg, model)
