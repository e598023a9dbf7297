"""The result of predicting one image."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import cv2
import numpy as np

from ..data import LabelSpace
from ..visualization.drawing import (
    add_legend,
    downsample,
    draw_boundaries,
    draw_overlay,
    encode_image,
)
from .logits import CONFIDENCE_SCALE
from .regions import extract_regions

# Saved overlays are downsampled to this height and width. Labels keep the full resolution.
MAX_OVERLAY_SIZE = 4096
_MAX_NOTEBOOK_OVERLAY_SIZE = 1024
# np.bincount copies its input to int64, so it gets chunks of about this many pixels.
_BINCOUNT_CHUNK_PIXELS = 1 << 22


class Polygon(NamedTuple):
    """One connected region. Each ring is closed, and holds (n, 2) x and y of pixel corners."""

    class_name: str
    label: int
    exterior: np.ndarray
    holes: list[np.ndarray]


@dataclass(eq=False, repr=False)
class Result:
    """The prediction for one image. A notebook displays its overlay.

    Attributes:
        image: (H, W, 3) uint8 RGB.
        labels: (H, W) indices into `class_names`; uint8, or uint16 above 255 classes. No-data
            pixels have ``label_space.ignore``, the largest value of the dtype.
        label_space: the classes.
        boundary: from a boundary model, (H, W) float32 edge probabilities. ``labels`` is then 1
            where they are at least 0.5.
        lazy_confidence: `quantized_confidence`, or a function that computes it on first access.
    """

    image: np.ndarray
    labels: np.ndarray
    label_space: LabelSpace
    boundary: np.ndarray | None = None
    lazy_confidence: np.ndarray | Callable[[], np.ndarray] | None = field(
        default=None, kw_only=True
    )

    @property
    def class_names(self) -> list[str]:
        return list(self.label_space.names)

    @property
    def has_data(self) -> np.ndarray:
        """(H, W) bool. No-data pixels are in no area or polygon, and have a confidence of 0."""
        return self.labels != self.label_space.ignore

    @property
    def confidence(self) -> np.ndarray:
        """(H, W) float32: the probability of each pixel's label."""
        if self.boundary is not None:
            return np.maximum(self.boundary, 1 - self.boundary) * self.has_data
        return self.quantized_confidence / np.float32(CONFIDENCE_SCALE)

    @property
    def quantized_confidence(self) -> np.ndarray:
        """(H, W) uint16: `confidence` times `CONFIDENCE_SCALE`."""
        assert self.lazy_confidence is not None, "the image was predicted with confidence=False"
        if callable(self.lazy_confidence):
            self.lazy_confidence = self.lazy_confidence()
        return self.lazy_confidence

    def mark_no_data(self, is_missing: np.ndarray) -> None:
        """Remove the prediction where ``is_missing``, (H, W) bool, is true."""
        self.labels[is_missing] = self.label_space.ignore
        if self.boundary is not None:
            self.boundary[is_missing] = 0
        if self.lazy_confidence is not None:
            self.quantized_confidence[is_missing] = 0

    def overlay(self, legend: bool = False) -> np.ndarray:
        """Draw the classes over the image, as (H, W, 3) uint8 RGB. A ``legend`` adds rows below."""
        return self.draw_preview(max(self.labels.shape), "present" if legend else "none")

    def areas(self) -> dict[str, int]:
        """Return the pixel count of each class, by class name."""
        class_count = len(self.label_space)
        pixel_counts = np.zeros(class_count, np.int64)
        chunk_count = 1 + self.labels.size // _BINCOUNT_CHUNK_PIXELS
        for chunk in np.array_split(self.labels, chunk_count):
            pixel_counts += np.bincount(chunk.ravel(), minlength=class_count)[:class_count]
        return dict(zip(self.label_space.names, pixel_counts.tolist(), strict=True))

    def polygons(self, min_area: int = 0) -> list[Polygon]:
        """Return the exact polygon of each connected region of at least ``min_area`` pixels."""
        polygons = []
        has_class = self.labels < len(self.label_space)
        for label, geometry in extract_regions(self.labels, has_class):
            exterior, *holes = (np.array(ring, np.int32) for ring in geometry["coordinates"])
            area = cv2.contourArea(exterior) - sum(map(cv2.contourArea, holes))
            if area >= min_area:
                polygons.append(Polygon(self.label_space.names[label], label, exterior, holes))
        return polygons

    def draw_preview(self, max_size: int = MAX_OVERLAY_SIZE, legend: str = "present") -> np.ndarray:
        """Draw the overlay at a limited size, as (h, w, 3) uint8 RGB.

        Args:
            max_size: the largest height and width, not counting the legend.
            legend: which classes the legend lists: "present", "all" or "none".
        """
        image = downsample(self.image, max_size)
        if self.boundary is not None:
            return draw_boundaries(image, downsample(self.boundary, max_size))
        label_space = self.label_space
        labels = downsample(self.labels, max_size, cv2.INTER_NEAREST)
        overlay = draw_overlay(image, labels, label_space.colors, label_space.background)
        is_missing = labels == label_space.ignore
        cv2.copyTo(image, is_missing.view(np.uint8), overlay)
        if legend == "none":
            return overlay

        class_count = len(label_space)
        legend_labels = np.arange(class_count)
        if legend == "present":
            histogram = cv2.calcHist([labels], [0], None, [class_count], [0, class_count])
            legend_labels = np.flatnonzero(histogram)
        legend_labels = legend_labels[legend_labels != label_space.background]
        names = [label_space.names[label] for label in legend_labels]
        colors = [label_space.colors[label] for label in legend_labels]
        return add_legend(overlay, names, colors)

    def __repr__(self) -> str:
        height, width = self.labels.shape
        nonzero_areas = {name: area for name, area in self.areas().items() if area}
        return f"Result({height}×{width}, areas={nonzero_areas})"

    def _repr_png_(self) -> bytes:
        return encode_image(self.draw_preview(_MAX_NOTEBOOK_OVERLAY_SIZE), "PNG")
