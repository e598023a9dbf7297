"""The paper's training augmentation, with all geometric transforms composed into one warp."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from detectron2.config import CfgNode

from ..utils.errors import UserError
from .readers.images import Ranges, rescale_intensity
from .readers.rasters import Windowed

_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])


class CropGeometry(NamedTuple):
    crop_to_source: np.ndarray  # (2, 3) affine map from a crop's pixel (x, y) to the source's
    crop_size: list[int]  # height and width


@dataclass(frozen=True)
class Augmentation:
    """Random scale, crop, flip and rotation, then colour jitter.

    The units are those of the ``INPUT`` keys in ``config/defaults.py``.
    """

    crop_size: Sequence[int] | None
    scale_range: Sequence[float] = (0.5, 2.0)
    scale_choices: Sequence[float] = ()
    min_sizes: Sequence[int] = (0,)  # candidates for the shorter edge; 0 keeps the image's
    max_size: int = 100_000
    flip: bool = True
    rotation: int = 10
    rotation_step: float = 1.0
    color_jitter: float = 0.25
    hue_jitter: float = 0.25
    thin_lines: bool = False  # class 1 is one pixel wide, and must stay connected when downsampled
    ranges: Ranges = ()

    @classmethod
    def from_config(cls, cfg: CfgNode) -> "Augmentation":
        _check_input_config(cfg.INPUT)
        crop = cfg.INPUT.CROP
        min_sizes = cfg.INPUT.MIN_SIZE_TRAIN or (0,)
        if cfg.INPUT.MIN_SIZE_TRAIN_SAMPLING == "range":
            min_sizes = range(min(min_sizes), max(min_sizes) + 1)
        return cls(
            crop_size=[int(length) for length in crop.SIZE] if crop.ENABLED else None,
            scale_range=cfg.INPUT.SCALE_RANGE,
            scale_choices=cfg.INPUT.SCALE_CHOICES,
            min_sizes=min_sizes,
            max_size=cfg.INPUT.MAX_SIZE_TRAIN,
            flip=cfg.INPUT.RANDOM_FLIP == "horizontal",
            rotation=cfg.INPUT.ROTATION,
            rotation_step=cfg.INPUT.ROTATION_STEP,
            color_jitter=cfg.INPUT.COLOR_JITTER,
            hue_jitter=cfg.INPUT.HUE_JITTER,
            thin_lines=cfg.MODEL.TASK == "boundary",
            ranges=cfg.INPUT.RANGES,
        )

    def __call__(
        self,
        image: np.ndarray | Windowed,
        labels: np.ndarray | Windowed,
        ignore_label: int,
        rng: np.random.Generator,
        crop_geometry: CropGeometry | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Augment one sample.

        Args:
            image: (H, W, C), from `open_image`.
            labels: (H, W).
            ignore_label: the label of crop pixels outside the image, which are black.
            rng: the source of all randomness.
            crop_geometry: the warp to apply; sampled from ``rng`` by default.

        Returns:
            The (h, w, C) crop in 0-255 and its (h, w) labels.
        """
        if crop_geometry is None:
            crop_geometry = self.sample_geometry(labels.shape, rng, None)
        height, width = crop_geometry.crop_size
        crop_to_source = crop_geometry.crop_to_source.copy()

        # Read only the bounding box of the crop, with a margin for interpolation.
        corners = crop_to_source @ [[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]]
        last_pixel = np.subtract(labels.shape[::-1], 1)
        left, top = (corners.min(1) - 2).astype(int).clip(0, last_pixel)
        right, bottom = (corners.max(1) + 3).astype(int).clip(1)
        image = image[top:bottom, left:right]
        labels = labels[top:bottom, left:right]
        crop_to_source[:, 2] -= left, top

        def warp_array(array: np.ndarray, interpolation: int, fill_value: int) -> np.ndarray:
            flags = interpolation | cv2.WARP_INVERSE_MAP
            return cv2.warpAffine(
                array, crop_to_source, (width, height), flags=flags, borderValue=fill_value
            )

        if self.ranges:
            bands = np.moveaxis(rescale_intensity(image, self.ranges), 2, 0)
            image = np.dstack([warp_array(band, cv2.INTER_LINEAR, 0) for band in bands])
            image = self._jitter_bands(image, rng)
        else:
            image = self._jitter_colors(warp_array(image, cv2.INTER_LINEAR, 0), rng)
        crop_labels = warp_array(labels, cv2.INTER_NEAREST, ignore_label)
        if self.thin_lines and abs(np.linalg.det(crop_to_source[:, :2])) > 1.01:
            _restore_thin_lines(crop_labels, labels, crop_to_source)
        return image, crop_labels

    def compute_required_scale(self, image_size: Sequence[int]) -> float:
        """Return the largest scale, at most 1, at which an image of (H, W) is ever sampled."""
        if not all(self.min_sizes) or self.thin_lines:
            return 1
        resize_scale = min(max(self.min_sizes) / min(image_size), self.max_size / max(image_size))
        return min(resize_scale * max(self.scale_choices or self.scale_range), 1)

    def sample_geometry(
        self, image_size: Sequence[int], rng: np.random.Generator, centroid: Sequence[int] | None
    ) -> CropGeometry:
        """Sample a scale, a crop position, a flip and a rotation.

        Args:
            image_size: (H, W) of the source.
            rng: the source of all randomness.
            centroid: a (row, column) that the crop must contain before it is rotated.
        """
        size = np.array(image_size)
        scale = self._sample_scale(size, rng)
        scaled_size = np.maximum((size * scale + 1e-9).astype(int), 1)
        crop_size = scaled_size if self.crop_size is None else np.array(self.crop_size)
        padding = np.where(scaled_size < crop_size, (crop_size - scaled_size) // 2 + 1, 0)
        max_origin = scaled_size + 2 * padding - crop_size
        if centroid is None:
            origin = rng.integers(0, max_origin, endpoint=True)
        else:
            scaled_centroid = (np.array(centroid) * scale).astype(int)
            origin = (scaled_centroid - rng.integers(crop_size)).clip(0, max_origin)
        flip_sign = -1 if self.flip and rng.random() < 0.5 else 1
        angle = self._sample_angle(rng)

        cos = np.cos(angle)
        sin = np.sin(angle)
        stride = (size / scaled_size)[::-1]  # source pixels per crop pixel, along x and y
        linear = stride[:, None] * np.array([[flip_sign * cos, -flip_sign * sin], [sin, cos]])
        source_center = (origin - padding + crop_size / 2)[::-1] * stride - 0.5
        offset = source_center - linear @ ((crop_size[::-1] - 1) / 2)
        return CropGeometry(np.column_stack([linear, offset]), crop_size.tolist())

    def _sample_scale(self, size: np.ndarray, rng: np.random.Generator) -> float:
        scale = rng.uniform(min(self.scale_range), max(self.scale_range))
        if self.scale_choices:
            scale = rng.choice(self.scale_choices)
        min_size = self.min_sizes[0] if len(self.min_sizes) == 1 else rng.choice(self.min_sizes)
        min_size = min_size or size.min()
        return scale * min(min_size / size.min(), self.max_size / size.max())

    def _sample_angle(self, rng: np.random.Generator) -> float:
        """Return a multiple of ``rotation_step``, in radians."""
        step_count = int(self.rotation / self.rotation_step)
        # -180° and 180° are the same angle, which must not be sampled twice as often.
        is_full_circle = step_count * self.rotation_step == 180
        stop = step_count if is_full_circle else step_count + 1
        return np.radians(self.rotation_step * rng.integers(-step_count, stop))

    def _jitter_bands(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Jitter brightness and contrast only, since hue and saturation are defined for RGB."""
        gain, contrast = (1 + self.color_jitter * rng.uniform(-1, 1, 2)).tolist()
        return (gain * (contrast * image + (1 - contrast) * image.mean())).clip(0, 255)

    def _jitter_colors(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        adjustments: list[tuple[Callable[[np.ndarray, float], np.ndarray], float]] = []
        if self.color_jitter:
            for function in (_adjust_brightness, _adjust_contrast, _adjust_saturation):
                adjustments.append((function, 1 + self.color_jitter * rng.uniform(-1, 1)))
        if self.hue_jitter:
            adjustments.append((_adjust_hue, self.hue_jitter * rng.uniform(-1, 1)))
        for index in rng.permutation(len(adjustments)):
            adjust_image, factor = adjustments[index]
            image = adjust_image(image, factor)
        return image


def _check_input_config(input_cfg: CfgNode) -> None:
    crop = input_cfg.CROP
    if crop.ENABLED and crop.TYPE != "absolute":
        raise UserError(f"INPUT.CROP.TYPE must be absolute, got {crop.TYPE}.")
    if crop.ENABLED and (len(crop.SIZE) != 2 or min(crop.SIZE) < 1):
        raise UserError(f"INPUT.CROP.SIZE must be [height, width] in pixels, got {crop.SIZE}.")
    if input_cfg.RANDOM_FLIP not in ("horizontal", "none"):
        raise UserError(
            f"INPUT.RANDOM_FLIP must be horizontal or none, got {input_cfg.RANDOM_FLIP}."
        )
    if len(input_cfg.SCALE_RANGE) != 2 or min(input_cfg.SCALE_RANGE) <= 0:
        raise UserError(
            "INPUT.SCALE_RANGE must be two positive factors, such as [0.5, 2.0], "
            f"got {input_cfg.SCALE_RANGE}."
        )
    if any(scale <= 0 for scale in input_cfg.SCALE_CHOICES):
        raise UserError(f"INPUT.SCALE_CHOICES must be positive, got {input_cfg.SCALE_CHOICES}.")


def _restore_thin_lines(
    crop_labels: np.ndarray, source_labels: np.ndarray, crop_to_source: np.ndarray
) -> None:
    """Project class 1 into ``crop_labels`` in place: nearest-neighbour sampling leaves gaps."""
    height, width = crop_labels.shape
    points = np.argwhere(source_labels == 1)[:, ::-1] - crop_to_source[:, 2]
    x, y = np.rint(np.linalg.solve(crop_to_source[:, :2], points.T)).astype(int)
    is_inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    crop_labels[y[is_inside], x[is_inside]] = 1


def _adjust_brightness(image: np.ndarray, factor: float) -> np.ndarray:
    return cv2.convertScaleAbs(image, dst=image, alpha=factor)


def _adjust_contrast(image: np.ndarray, factor: float) -> np.ndarray:
    mean_luma = _LUMA_WEIGHTS @ cv2.mean(image)[:3]
    return cv2.addWeighted(image, factor, image, 0, (1 - factor) * mean_luma, dst=image)


def _adjust_saturation(image: np.ndarray, factor: float) -> np.ndarray:
    return cv2.transform(image, factor * np.eye(3) + (1 - factor) * _LUMA_WEIGHTS)


def _adjust_hue(image: np.ndarray, factor: float) -> np.ndarray:
    """Shift the hue by ``factor`` of the full hue circle."""
    hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL)
    hsv[..., 0] += np.uint8(round(factor * 256) % 256)
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL, dst=image)
