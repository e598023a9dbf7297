"""Drawing an image's annotations into a mask of class names or of object ids."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ...utils.errors import UserError
from ..label_space import BACKGROUND_NAMES, UNCOVERED, Pixel
from .geometry import Geometry, InvalidAnnotation, PixelGeometry, Size
from .masks import RawMask, index_mask_values
from .rasters import Box, Raster

# A larger shape is clipped to the window before it is drawn, which may move an edge by a pixel.
_MAX_UNCLIPPED_PIXELS = 1 << 25


class Shape(NamedTuple):
    """One annotation.

    Attributes:
        class_name: None marks a region to ignore, which every other shape covers.
        geometry: a `Geometry` or, in `VectorAnnotations`, a shapely geometry.
        object_id: positive, and shared by the parts of one object.
    """

    class_name: str | None
    geometry: Any
    object_id: int


@dataclass(frozen=True, eq=False)
class Annotations:
    """The shapes of one image.

    Attributes:
        path: of the annotation file, for messages.
        sorts_by_area: small shapes cover large ones. Otherwise later shapes cover earlier ones.
        stated_size: the (H, W) that the file gives for the image, if any.
        ignores_uncovered: pixels outside all shapes are ignored, and are not background.
    """

    path: str
    shapes: Sequence[Shape]
    sorts_by_area: bool = False
    stated_size: Size | None = None
    ignores_uncovered: bool = False

    def paint(
        self, canvas: np.ndarray, window: Box, image_size: Size, get_value: Callable[[Shape], int]
    ) -> None:
        """Draw the shapes, at a cost that is proportional to their bounding boxes.

        Args:
            canvas: (h, w), modified in place.
            window: the part of the image that ``canvas`` covers.
            image_size: (H, W).
            get_value: called for each shape, in drawing order.
        """
        image_box = (0, image_size[0], 0, image_size[1])
        # Crops of one image share the geometries. A whole image is not drawn twice in a row.
        resolve = _resolve_shapes if tuple(window) == image_box else _resolve_shapes_cached
        for shape, geometry, shape_box in resolve(self, image_size):
            value = get_value(shape)
            if not (visible_box := _intersect_boxes(shape_box, window)):
                continue
            drawn_box = _intersect_boxes(shape_box, image_box) or visible_box
            if (drawn_box[1] - drawn_box[0]) * (
                drawn_box[3] - drawn_box[2]
            ) > _MAX_UNCLIPPED_PIXELS:
                drawn_box = visible_box
            mask = geometry.draw(drawn_box)[_get_slices(visible_box, drawn_box)]
            np.copyto(canvas[_get_slices(visible_box, window)], value, where=mask.view(bool))


@dataclass(frozen=True, eq=False)
class VectorAnnotations(Annotations):
    """Shapely geometries, which cover the pixels whose centers they contain.

    Attributes:
        transform: the affine map from pixels to the geometries' coordinates.
    """

    transform: Any = None

    def paint(
        self, canvas: np.ndarray, window: Box, image_size: Size, get_value: Callable[[Shape], int]
    ) -> None:
        import shapely
        from rasterio import Affine
        from rasterio.features import rasterize

        shapes = sorted(self.shapes, key=lambda shape: shape.class_name is not None)
        values = [get_value(shape) for shape in shapes]
        tree = shapely.STRtree([shape.geometry for shape in shapes])
        indices = sorted(tree.query(compute_footprint(window, self.transform)))
        if indices:
            transform = self.transform @ Affine.translation(window[2], window[0])
            visible = [(shapes[index].geometry, values[index]) for index in indices]
            rasterize(visible, out=canvas, transform=transform)


def compute_footprint(box: Box, transform: Any) -> Any:
    """Return the shapely polygon that a window covers.

    Args:
        box: in pixels.
        transform: the affine map from pixels to coordinates.
    """
    import shapely

    top, bottom, left, right = box
    corners = (left, top), (right, top), (right, bottom), (left, bottom)
    return shapely.Polygon([transform @ corner for corner in corners])


def rasterize_classes(
    annotations: Annotations, image_size: Size, window: Box | None = None, image: Any = None
) -> RawMask:
    """Return a mask whose values are class names.

    Args:
        annotations: of one image.
        image_size: its (H, W).
        window: the part to draw; all of it by default.
        image: if it is a `Raster`, its no-data pixels are ignored.
    """
    window = window or (0, image_size[0], 0, image_size[1])
    values: dict[str | None, int] = {None if annotations.ignores_uncovered else UNCOVERED: 0}
    name_count = len({shape.class_name for shape in annotations.shapes}) + 2
    canvas = _allocate_canvas(window, np.uint8 if name_count <= 256 else np.uint16)

    def get_value(shape: Shape) -> int:
        return values.setdefault(shape.class_name, len(values))

    annotations.paint(canvas, window, image_size, get_value)
    if isinstance(image, Raster) and image.may_lack_data:
        canvas[~image.has_data(window)] = values.setdefault(None, len(values))
    names = list(values)
    return index_mask_values(canvas, lambda value: Pixel("named", name=names[value]))


def rasterize_object_ids(
    annotations: Annotations, image_size: Size, window: Box | None = None
) -> np.ndarray:
    """Return (h, w) int32 object ids, with 0 for none.

    Args:
        annotations, image_size, window: as for `rasterize_classes`.
    """
    window = window or (0, image_size[0], 0, image_size[1])
    canvas = _allocate_canvas(window, np.int32)
    annotations.paint(
        canvas, window, image_size, lambda shape: shape.object_id if _is_foreground(shape) else 0
    )
    return canvas


def has_background_strokes(
    annotations: Annotations, image_size: Size, window: Box | None = None
) -> bool:
    """Return whether background is drawn mostly outside other shapes, so not as their holes.

    Args:
        annotations, image_size, window: as for `rasterize_classes`.
    """
    background = [x for x in annotations.shapes if x.class_name and not _is_foreground(x)]
    if not background:
        return False
    window = window or (0, image_size[0], 0, image_size[1])
    canvas = _allocate_canvas(window, np.uint8)
    replace(annotations, shapes=background).paint(canvas, window, image_size, lambda _: 1)
    drawn_count = np.count_nonzero(canvas)
    foreground = list(filter(_is_foreground, annotations.shapes))
    replace(annotations, shapes=foreground).paint(canvas, window, image_size, lambda _: 0)
    return bool(2 * np.count_nonzero(canvas) > drawn_count)


def _is_foreground(shape: Shape) -> bool:
    return shape.class_name is not None and shape.class_name.casefold() not in BACKGROUND_NAMES


def _resolve_shapes(
    annotations: Annotations, image_size: Size
) -> list[tuple[Shape, PixelGeometry, Box]]:
    """Return each shape with its pixel geometry and its bounding box, in drawing order."""
    resolved = []
    for shape in annotations.shapes:
        source: Geometry = shape.geometry
        try:
            geometry = source.resolve(image_size)
        except InvalidAnnotation as error:
            raise UserError(
                f"{annotations.path}: a shape of class {shape.class_name!r} {error}. Correct it, "
                "or export the file again."
            ) from error
        resolved.append((shape, geometry, geometry.compute_box()))

    def get_order(entry: tuple[Shape, PixelGeometry, Box]) -> tuple[bool, float]:
        shape, geometry, _ = entry
        return shape.class_name is not None, -geometry.compute_area() * annotations.sorts_by_area

    return sorted(resolved, key=get_order)


_resolve_shapes_cached = lru_cache(32)(_resolve_shapes)


def _allocate_canvas(window: Box, dtype: Any) -> np.ndarray:
    top, bottom, left, right = window
    return np.zeros((bottom - top, right - left), dtype)


def _intersect_boxes(first: Box, second: Box) -> Box | None:
    top, bottom = max(first[0], second[0]), min(first[1], second[1])
    left, right = max(first[2], second[2]), min(first[3], second[3])
    return (top, bottom, left, right) if top < bottom and left < right else None


def _get_slices(inner: Box, outer: Box) -> tuple[slice, slice]:
    top, _, left, _ = outer
    return slice(inner[0] - top, inner[1] - top), slice(inner[2] - left, inner[3] - left)
