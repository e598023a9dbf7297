"""A dataset's classes, and their encoding in mask files."""

import colorsys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..utils.errors import UserError, format_truncated_list

Color = tuple[int, int, int]

BLACK: Color = (0, 0, 0)
WHITE: Color = (255, 255, 255)
# The label of a mask value that maps to no class.
UNKNOWN = -1
# The class name of pixels that no annotation covers.
UNCOVERED = ""
IGNORE_NAMES = ("ignore", "ignored", "__ignore__")
BACKGROUND_NAMES = ("background", "_background_", "__background__", "bg")


# The reprs of `Pixel` and `LabelSpace` are hashed into stored digests. Renaming either class or
# any of their fields makes a resumed run report changed data.
class Pixel(NamedTuple):
    """One distinct value of a mask file."""

    form: str  # the file type: grey, palette, color, jpeg, bands, or named for class names
    value: float | None = None  # the stored number; None for a colour
    color: Color | None = None  # the displayed colour
    alpha: int = 255
    is_nodata: bool = False  # whether it equals the file's no-data tag
    name: str | None = None  # the class in a named mask, where None means ignored


@dataclass(frozen=True)
class LabelSpace:
    """The K classes of a dataset, and the mapping from mask values to their labels.

    Attributes:
        names: of classes 0 to K−1.
        colors: the RGB colour of each class.
        values: each class's value in a grey or palette mask; empty means 0 to K−1.
        ignored_values: mask values that map to `ignore`, besides `ignore` itself.
        ignored_colors: mask colours that map to `ignore`.
        has_color_masks: false if ``colors`` is only for visualization.
        more_colors: additional (colour, label) pairs.
        ignores_other_colors: whether an unlisted colour is ignored, and not an error.
        more_values: additional (value, label) pairs.
        ignores_other_values: whether an unlisted value is ignored, and not an error.
        rules: (`Pixel.form`, encoding) pairs, where the form "" is the default. An encoding is
            "values", "colors", "levels" (a palette's grey intensities), "binary", "threshold" or
            "bands" (one-hot, with a band for every class).
            The prefix "alpha " applies it to the alpha channel. If there are no pairs,
            `load_records` detects them from the masks.
        usual_pixels: the mask value that was observed for each class.
    """

    names: tuple[str, ...]
    colors: tuple[Color, ...]
    values: tuple[int, ...] = ()
    ignored_values: tuple[int, ...] = ()
    ignored_colors: tuple[Color, ...] = (BLACK,)
    has_color_masks: bool = True
    more_colors: tuple[tuple[Color, int], ...] = ()
    ignores_other_colors: bool = False
    more_values: tuple[tuple[int, int], ...] = ()
    ignores_other_values: bool = False
    rules: tuple[tuple[str, str], ...] = ()
    usual_pixels: tuple[Pixel, ...] = field(default=(), compare=False, repr=False)

    def __len__(self) -> int:
        return len(self.names)

    @property
    def dtype(self) -> type[np.unsignedinteger]:
        """The dtype of label maps."""
        return np.uint8 if len(self) <= 255 else np.uint16

    @property
    def ignore(self) -> int:
        """The label of pixels without a class: 255, or 65535 with more than 255 classes."""
        return 255 if len(self) <= 255 else 65535

    @cached_property
    def background(self) -> int | None:
        """The label of the class named as background; otherwise 0 for two classes, or None."""
        for label, name in enumerate(self.names):
            if name.casefold() in BACKGROUND_NAMES:
                return label
        return 0 if len(self) == 2 else None

    @property
    def foreground_first(self) -> list[int]:
        """All labels, with the background last."""
        return sorted(range(len(self)), key=lambda label: label == self.background)

    @cached_property
    def value_to_label(self) -> dict[float, int]:
        """The label of each value of a grey or palette mask."""
        ignored_values = [*self.ignored_values, self.ignore, 65535]
        ignored: dict[float, int] = dict.fromkeys(ignored_values, self.ignore)
        labels = {value: label for label, value in enumerate(self.values or range(len(self)))}
        return ignored | dict(self.more_values) | labels

    @cached_property
    def color_to_label(self) -> dict[Color, int]:
        """The label of each colour of a colour mask."""
        if not self.has_color_masks:
            return {}
        ignored = dict.fromkeys(self.ignored_colors, self.ignore)
        labels = {color: label for label, color in enumerate(self.colors)}
        return ignored | dict(self.more_colors) | labels

    @cached_property
    def name_to_label(self) -> dict[str | None, int]:
        """The label of each class name, both verbatim and case-folded."""
        verbatim = {name: label for label, name in enumerate(self.names)}
        casefolded = {name.casefold(): label for label, name in enumerate(self.names)}
        background_labels = (casefolded[name] for name in BACKGROUND_NAMES if name in casefolded)
        uncovered_label = next(
            background_labels, self._get_default_label(self.ignores_other_values)
        )
        labels: dict[str | None, int] = dict.fromkeys([None, *IGNORE_NAMES], self.ignore)
        labels |= dict.fromkeys([UNCOVERED, *BACKGROUND_NAMES], uncovered_label)
        return labels | casefolded | verbatim

    def replace_encoding(self, encoding: str) -> "LabelSpace":
        """Return a copy that decodes every mask with ``encoding``."""
        return replace(self, rules=(("", encoding),))

    def get_mask_values(self) -> tuple[Pixel, ...]:
        """Return the value that a new mask of this dataset stores for each class."""
        if self.usual_pixels:
            return self.usual_pixels
        if self.get_encoding("") == "colors":
            return tuple(Pixel("color", None, color) for color in self.colors)
        return tuple(Pixel("grey", value) for value in self.values or range(len(self)))

    def get_encoding(self, form: str) -> str:
        """Return the encoding of masks whose `Pixel.form` is ``form``."""
        encodings = dict(self.rules)
        return encodings.get(form) or encodings.get("", "values")

    def decode_pixel(self, pixel: Pixel, encoding: str = "") -> int:
        """Return the label of a mask value, or `UNKNOWN`.

        Args:
            pixel: the mask value.
            encoding: overrides the encoding in ``rules``.
        """
        if pixel.form == "named":
            return self._decode_name(pixel.name)
        encoding = encoding or self.get_encoding(pixel.form)
        if encoding.startswith("alpha "):
            pixel = Pixel("grey", pixel.alpha, (pixel.alpha,) * 3)
            encoding = encoding.removeprefix("alpha ")
        if pixel.form == "jpeg" and encoding != "threshold":
            return UNKNOWN
        if encoding in ("binary", "threshold"):
            return self._decode_binary(pixel, encoding)
        if encoding == "colors":
            label = self._decode_color(pixel.color)
        else:
            label = self._decode_value(pixel, encoding)
        return self.ignore if label == UNKNOWN and pixel.is_nodata else label

    def describe_unknown(self, pixel_counts: Mapping[Pixel, int], source: object) -> str:
        """Return the error message for mask values that map to no class.

        Args:
            pixel_counts: the number of pixels with each such value.
            source: names the file or files.
        """
        pixels = sorted(pixel_counts, key=lambda pixel: -pixel_counts[pixel])
        most_frequent = pixels[0]
        total_count = sum(pixel_counts.values())
        if most_frequent.form == "jpeg":
            return (
                f"{source} is a JPEG, whose compression changes labels unless they are black and "
                "white. Export the mask again as PNG."
            )
        if most_frequent.form == "named":
            names = dict.fromkeys(repr(pixel.name or "background") for pixel in pixels)
            return (
                f"{source} labels {format_truncated_list(names)} in {total_count:,} pixels, but "
                "there is no such class. Add it to the class list."
            )
        if most_frequent.value is None or "colors" in self.get_encoding(most_frequent.form):
            colors = list(dict.fromkeys(pixel.color or BLACK for pixel in pixels))
            example_color = " ".join(map(str, colors[0]))
            return (
                f"{source} holds colours that belong to no class: "
                f"{format_truncated_list(colors, 12)}, in {total_count:,} pixels. In classes.txt, "
                f"assign each to a class with `name {example_color}`, ignore it with "
                f"`ignore {example_color}`, or ignore all of them with `* ignore`. Many unexpected "
                "colours indicate antialiased edges: export the mask without antialiasing."
            )
        values = sorted({pixel.value for pixel in pixels if pixel.value is not None})
        expected = format_truncated_list(self.values, 20) if self.values else f"0-{len(self) - 1}"
        return (
            f"{source} holds label {format_truncated_list(values, 12)}, in {total_count:,} pixels, "
            f"but the classes are {expected}. In classes.txt, number every line and add "
            f"`{values[0]} name`, ignore the value with `{values[0]} ignore`, or ignore all such "
            "values with `* ignore`."
        )

    def _get_default_label(self, ignores_unlisted: bool) -> int:
        return self.ignore if ignores_unlisted else UNKNOWN

    def _decode_name(self, name: str | None) -> int:
        if name in self.name_to_label:
            return self.name_to_label[name]
        default_label = self._get_default_label(self.ignores_other_values)
        return self.name_to_label.get(name and name.casefold(), default_label)

    def _decode_binary(self, pixel: Pixel, encoding: str) -> int:
        intensity = max(pixel.color or BLACK) if pixel.value is None else pixel.value
        if pixel.is_nodata and intensity:
            return self.ignore
        is_bright = intensity >= 128 if encoding == "threshold" else intensity != 0
        # The class list may declare class 1 as the black one.
        black_label = self.value_to_label.get(0) if self.values else self.color_to_label.get(BLACK)
        is_inverted = black_label == 1
        return int(is_bright != is_inverted)

    def _decode_color(self, color: Color | None) -> int:
        if not color:
            return UNKNOWN
        return self.color_to_label.get(color, self._get_default_label(self.ignores_other_colors))

    def _decode_value(self, pixel: Pixel, encoding: str) -> int:
        value = pixel.value
        if encoding == "levels" and pixel.form == "palette":
            value = pixel.color[0] if pixel.color and len(set(pixel.color)) == 1 else None
        if value is None:
            return UNKNOWN
        if encoding == "bands":
            value -= 1
        return self.value_to_label.get(value, self._get_default_label(self.ignores_other_values))


def generate_colors(count: int) -> tuple[Color, ...]:
    """Return ``count`` colours, of which consecutive ones differ in hue and brightness."""
    golden_ratio_conjugate = (5**0.5 - 1) / 2
    colors = []
    for index in range(count):
        hue = index * golden_ratio_conjugate % 1
        brightness = 255 - 50 * (index % 3)
        red, green, blue = colorsys.hsv_to_rgb(hue, 0.8, brightness)
        colors.append((round(red), round(green), round(blue)))
    return tuple(colors)


def build_label_space(names: Sequence[str]) -> LabelSpace:
    """Return a label space whose colours are generated, for visualization only."""
    return LabelSpace(tuple(names), generate_colors(len(names)), has_color_masks=False)


def build_unnamed_label_space(count: int) -> LabelSpace:
    """Return a label space with the placeholder names "class 0", "class 1" and so on."""
    return LabelSpace(tuple(f"class {index}" for index in range(count)), generate_colors(count))


def serialize_label_space(label_space: LabelSpace) -> dict[str, Any]:
    """Return the class metadata of a checkpoint or exported model, as plain data."""
    return {
        "class_names": list(label_space.names),
        "class_colors": [[int(channel) for channel in color] for color in label_space.colors],
        "class_pixels": [
            [pixel.form, pixel.value, pixel.color, pixel.alpha]
            for pixel in label_space.get_mask_values()
        ],
    }


def deserialize_label_space(metadata: Mapping[str, Any]) -> LabelSpace:
    """Invert `serialize_label_space`."""
    stored_pixels = metadata.get("class_pixels", ())  # absent in checkpoint format 1
    pixels = tuple(
        Pixel(form, value, color and tuple(color), alpha)
        for form, value, color, alpha in stored_pixels
    )
    colors = tuple(map(tuple, metadata["class_colors"]))
    return LabelSpace(tuple(metadata["class_names"]), colors, usual_pixels=pixels)


def require_same_classes(
    actual_names: Sequence[str], expected_names: Sequence[str], source: object
) -> None:
    """Raise `UserError` unless the class names match in order, ignoring case.

    Args:
        actual_names: of a model or a prediction. Placeholder names match any of the same count.
        expected_names: of the dataset.
        source: names the model or prediction in the message.
    """
    actual = [name.casefold() for name in actual_names]
    expected = [name.casefold() for name in expected_names]
    placeholders = list(build_unnamed_label_space(len(expected)).names)
    if actual in (expected, placeholders):
        return
    actual_text = format_truncated_list(actual_names, 30)
    expected_text = format_truncated_list(expected_names, 30)
    if sorted(actual) == sorted(expected):
        raise UserError(
            f"{source} has the classes in another order: {actual_text}, but the dataset has "
            f"{expected_text}. Reorder the dataset's class list, or fine-tune: MODEL.WEIGHTS and a "
            "new OUTPUT_DIR."
        )
    raise UserError(
        f"{source} does not fit the data: its classes are {actual_text}, and the dataset's are "
        f"{expected_text}. Use the same names if they are the same classes, or fine-tune: "
        "MODEL.WEIGHTS and a new OUTPUT_DIR."
    )
