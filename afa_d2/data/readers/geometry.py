"""The geometries of annotations. Each is drawn within its own bounding box."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from .rasters import Box

Size = tuple[int, int]

# The width that labelme's own export gives to points and lines.
STROKE_WIDTH = 10
# OpenCV's fixed-point coordinates overflow beyond this.
_MAX_COORDINATE = 1 << 20
# pycocotools allocates 80 bytes for each pixel of a polygon's perimeter.
_MAX_COCO_PERIMETER = 5e6


class InvalidAnnotation(ValueError):
    """The message completes a sentence whose subject is the annotation."""


class Geometry:
    """A region of an image."""

    def resolve(self, image_size: Size) -> "PixelGeometry":
        """Return the region in the pixels of an image of this (H, W)."""
        raise NotImplementedError


class PixelGeometry(Geometry):
    """A region that can be drawn."""

    def resolve(self, image_size: Size) -> "PixelGeometry":
        return self

    def compute_box(self) -> Box:
        raise NotImplementedError

    def compute_area(self) -> float:
        top, bottom, left, right = self.compute_box()
        return (bottom - top) * (right - left)

    def draw(self, box: Box) -> np.ndarray:
        """Return the uint8 mask of ``box``, which lies within `compute_box`."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Polygon(PixelGeometry):
    """(n, 2) int32 x and y. The pixels on the edges are inside."""

    vertices: np.ndarray
    holes: Sequence[np.ndarray] = ()

    def compute_box(self) -> Box:
        return _compute_bounds(self.vertices, margin=0)

    def compute_area(self) -> float:
        return cv2.contourArea(self.vertices)

    def draw(self, box: Box) -> np.ndarray:
        mask, origin = _allocate_mask(box)
        cv2.fillPoly(mask, [self.vertices - origin], 1)
        for hole in self.holes:
            cv2.fillPoly(mask, [hole - origin], 0)
        return mask


@dataclass(frozen=True, eq=False)
class NormalizedPolygon(Geometry):
    """(n, 2) x and y, as fractions of the width and the height."""

    vertices: np.ndarray

    def resolve(self, image_size: Size) -> Polygon:
        return Polygon(convert_to_pixels(self.vertices * image_size[::-1]))


@dataclass(frozen=True, eq=False)
class Stroke(PixelGeometry):
    """A polyline of `STROKE_WIDTH` through (n, 2) int32 x and y."""

    vertices: np.ndarray

    def compute_box(self) -> Box:
        return _compute_bounds(self.vertices, margin=STROKE_WIDTH)

    def draw(self, box: Box) -> np.ndarray:
        mask, origin = _allocate_mask(box)
        return cv2.polylines(mask, [self.vertices - origin], False, 1, STROKE_WIDTH - 1)


@dataclass(frozen=True, eq=False)
class Circle(PixelGeometry):
    center: np.ndarray  # (2,) int32
    radius: int

    def compute_box(self) -> Box:
        return _compute_bounds(self.center[None], margin=self.radius)

    def draw(self, box: Box) -> np.ndarray:
        mask, origin = _allocate_mask(box)
        return cv2.circle(mask, (self.center - origin).tolist(), self.radius, 1, cv2.FILLED)


@dataclass(frozen=True, eq=False)
class Bitmap(PixelGeometry):
    mask: np.ndarray  # (h, w) bool
    top: int
    left: int

    def compute_box(self) -> Box:
        height, width = self.mask.shape
        return self.top, self.top + height, self.left, self.left + width

    def compute_area(self) -> float:
        return int(np.count_nonzero(self.mask))

    def draw(self, box: Box) -> np.ndarray:
        top, bottom, left, right = box
        rows = slice(top - self.top, bottom - self.top)
        return self.mask[rows, left - self.left : right - self.left]


@dataclass(frozen=True, eq=False)
class PngBitmap(Geometry):
    """A PNG whose opaque or, without transparency, non-black pixels are inside."""

    content: bytes
    top: int
    left: int

    def resolve(self, image_size: Size) -> Bitmap:
        try:
            with Image.open(io.BytesIO(self.content), formats=["PNG"]) as image:
                has_alpha = "A" in image.getbands() or "transparency" in image.info
                band = image.convert("RGBA").getchannel("A") if has_alpha else image.convert("L")
        except (Image.DecompressionBombError, OSError, SyntaxError, ValueError) as error:
            raise InvalidAnnotation("has a bitmap that is not a readable PNG") from error
        return Bitmap(np.asarray(band) > 0, self.top, self.left)


@dataclass(frozen=True, eq=False)
class RunLengths(PixelGeometry):
    """Alternating lengths of outside and inside runs, which fill ``box`` row by row.

    Attributes:
        order: "F" fills it column by column instead.
    """

    lengths: np.ndarray
    box: Box
    order: Any = "C"

    def compute_box(self) -> Box:
        return self.box

    def compute_area(self) -> float:
        return int(self.lengths[1::2].sum())

    def draw(self, box: Box) -> np.ndarray:
        top, bottom, left, right = self.box
        is_inside = np.arange(len(self.lengths)) % 2 == 1
        mask = is_inside.repeat(self.lengths).reshape(bottom - top, right - left, order=self.order)
        return Bitmap(mask, top, left).draw(box)


@dataclass(frozen=True, eq=False)
class CocoPolygons(Geometry):
    """The union of flat x, y lists in continuous coordinates, rasterized as pycocotools does."""

    rings: Sequence[np.ndarray]

    def resolve(self, image_size: Size) -> RunLengths:
        rings = [ring.clip(-(1 << 16), 1 << 16) for ring in self.rings]
        perimeter = sum(np.abs(ring[2:] - ring[:-2]).sum() for ring in rings)
        if perimeter > _MAX_COCO_PERIMETER or math.prod(image_size) >= 1 << 31:
            raise InvalidAnnotation(
                f"has a perimeter of {perimeter:,.0f} pixels in an image of size {image_size}; the "
                f"limits are {_MAX_COCO_PERIMETER:,.0f} and {1 << 31:,} pixels"
            )
        encoded = coco_mask.frPyObjects([ring.tolist() for ring in rings], *image_size)
        return crop_coco_runs(decode_coco_counts(coco_mask.merge(encoded)["counts"]), image_size)


def decode_coco_counts(text: bytes) -> np.ndarray:
    """Return the run lengths of a compressed COCO RLE.

    pycocotools only decodes to a whole image, and writes out of bounds if the lengths are wrong.
    Each length is a signed little-endian number of 5-bit groups. From the fourth on, it is stored
    as the difference from the one two before it.
    """
    groups = np.frombuffer(text, np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero(groups & 0x20 == 0)
    group_counts = np.diff(ends, prepend=-1)
    is_terminated = len(ends) and ends[-1] == len(groups) - 1
    if not is_terminated or groups.min() < 0 or groups.max() > 63 or group_counts.max() > 7:
        raise InvalidAnnotation("has `counts` that are not a compressed RLE")
    starts = ends - group_counts + 1
    shifts = 5 * (np.arange(len(groups)) - starts.repeat(group_counts))
    lengths = np.add.reduceat((groups & 0x1F) << shifts, starts)
    lengths -= (groups[ends] & 0x10 != 0) * (1 << 5 * group_counts)
    lengths[1::2] = lengths[1::2].cumsum()
    lengths[2::2] = lengths[2::2].cumsum()
    return lengths


def crop_coco_runs(lengths: np.ndarray, image_size: Size) -> RunLengths:
    """Restrict a whole image's column-major runs to their bounding box.

    Args:
        lengths: (n,), as `check_run_lengths` accepts them.
        image_size: (H, W).
    """
    height = image_size[0]
    inside_lengths = lengths[1::2]
    starts = (lengths.cumsum()[1::2] - inside_lengths)[inside_lengths > 0]
    inside_lengths = inside_lengths[inside_lengths > 0]
    if not len(starts):
        return RunLengths(np.zeros(0, int), (0, 0, 0, 0))
    columns, rows = np.divmod(starts, height)
    top, bottom = int(rows.min()), int((rows + inside_lengths).max())
    if bottom > height:  # a run continues in the next column
        top, bottom = 0, height
    left = int(columns[0])
    right = int(starts[-1] + inside_lengths[-1] - 1) // height + 1
    local_starts = (columns - left) * (bottom - top) + rows - top
    edges = np.stack([local_starts, local_starts + inside_lengths], 1).ravel()
    local_lengths = np.diff(edges, prepend=0, append=(right - left) * (bottom - top))
    return RunLengths(local_lengths, (top, bottom, left, right), "F")


def check_run_lengths(lengths: np.ndarray, size: Sequence[int]) -> None:
    """Raise `InvalidAnnotation` unless the runs fill an area exactly.

    Args:
        lengths: (n,).
        size: the area's (H, W).
    """
    pixel_count = math.prod(size)
    is_in_range = lengths.ndim == 1 and ((lengths >= 0) & (lengths <= pixel_count)).all()
    if min(size) < 1 or not is_in_range or lengths.sum() != pixel_count:
        raise InvalidAnnotation(
            f"has run lengths that sum to {lengths.sum():,}, but they must be non-negative and sum "
            f"to {size[0]}×{size[1]} = {pixel_count:,}"
        )


def parse_points(coordinates: Any, min_count: int = 1) -> np.ndarray:
    """Return finite (n, 2) float64 x and y, or raise `InvalidAnnotation`.

    Args:
        coordinates: pairs of numbers, or a flat list of them.
        min_count: the least n.
    """
    try:
        values = np.array(coordinates, float)
    except (OverflowError, TypeError, ValueError) as error:
        raise InvalidAnnotation("has coordinates that are not pairs of numbers") from error
    is_flat = values.ndim == 1 and len(values) % 2 == 0
    if not (is_flat or values.shape[1:] == (2,)):
        raise InvalidAnnotation("has coordinates that are not pairs of numbers")
    if not np.isfinite(values).all():
        raise InvalidAnnotation("has a coordinate that is NaN, infinite or null")
    if values.size < 2 * min_count:
        raise InvalidAnnotation(f"has {values.size // 2} points, but needs at least {min_count}")
    return values.reshape(-1, 2)


def convert_to_pixels(points: np.ndarray) -> np.ndarray:
    """Return the int32 indices of the pixels that contain (..., 2) points."""
    return np.floor(points.clip(-_MAX_COORDINATE, _MAX_COORDINATE) + 1e-3).astype(np.int32)


def list_rectangle_corners(diagonal: np.ndarray) -> np.ndarray:
    """Return the (4, 2) corners of the rectangle with two opposite ones, (2, 2)."""
    (x0, y0), (x1, y1) = diagonal
    return np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]])


def build_circle(center: np.ndarray, radius: float) -> Circle:
    return Circle(convert_to_pixels(center), round(min(abs(radius), 1 << 15)))


def build_ellipse(center: np.ndarray, radii: np.ndarray, degrees: float) -> Polygon:
    """Approximate an ellipse by a polygon.

    Args:
        center, radii: (2,) x and y.
        degrees: the clockwise rotation.
    """
    angles = np.linspace(0, 2 * np.pi, 180, endpoint=False)
    points = radii[0] * np.cos(angles) + 1j * radii[1] * np.sin(angles)
    points *= np.exp(1j * math.radians(degrees))
    return Polygon(
        convert_to_pixels(parse_points(center + np.stack([points.real, points.imag], 1)))
    )


def _compute_bounds(points: np.ndarray, margin: int) -> Box:
    left, top = (points.min(0) - margin).tolist()
    right, bottom = (points.max(0) + margin + 1).tolist()
    return top, bottom, left, right


def _allocate_mask(box: Box) -> tuple[np.ndarray, np.ndarray]:
    """Return zeros that cover ``box``, and the x and y of their first pixel."""
    top, bottom, left, right = box
    return np.zeros((bottom - top, right - left), np.uint8), np.array([left, top], np.int32)
