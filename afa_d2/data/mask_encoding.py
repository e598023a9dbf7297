"""Detecting how a dataset's masks encode their classes, once, from all of them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from ..utils.errors import UserError, format_truncated_list
from .label_space import BLACK, UNKNOWN, WHITE, LabelSpace, Pixel
from .readers.masks import RawMask

_DESCRIPTIONS = {
    "values": "their stored numbers are class values",
    "colors": "their colours are the classes'",
    "levels": "the grey levels that their palettes show are class values",
    "bands": "each band marks one class",
    "binary": "0 is the first class, and the other value the second",
    "threshold": "they are black and white with some other values, and are thresholded at 128",
}
# Antialiasing produces these intensities only along edges, never in flat areas.
_MID_GREYS = range(16, 240)
# Values are stray if they are this rare beside the foreground, and in each file that has them.
_MAX_STRAY_FRACTION = 0.01
_MAX_STRAY_PIXELS_PER_FILE = 16


class MaskStatistics(NamedTuple):
    counts: Mapping[Pixel, int]
    flat_grey_count: int = 0  # of mid-grey pixels whose neighbors have the same value


def compute_mask_statistics(raw_mask: RawMask) -> MaskStatistics:
    counts: dict[Pixel, int] = {}
    for pixel, count in zip(raw_mask.pixels, raw_mask.counts, strict=True):
        counts[pixel] = counts.get(pixel, 0) + count
    intensities = [_get_intensity(pixel) for pixel in raw_mask.pixels]
    if not any(intensity in _MID_GREYS for intensity in intensities):
        return MaskStatistics(counts)
    grey = raw_mask.apply_lookup_table(np.array(intensities, np.uint8))
    is_flat = cv2.morphologyEx(grey, cv2.MORPH_GRADIENT, np.ones((3, 3))) == 0
    is_mid_grey = (grey >= _MID_GREYS.start) & (grey < _MID_GREYS.stop)
    return MaskStatistics(counts, int((is_flat & is_mid_grey).sum()))


def detect_encodings(masks: Collection[MaskStatistics], label_space: LabelSpace) -> LabelSpace:
    """Return the label space with one encoding for all masks, or else one for each file type.

    Where none fits it has the closest, under which the conflicting values are unknown.

    Args:
        masks: all of the dataset.
        label_space: its classes.

    Raises:
        UserError: if two encodings fit and give different labels.
    """
    masks = [mask for mask in masks if any(pixel.form != "named" for pixel in mask.counts)]
    if not masks:
        return label_space.replace_encoding("values")
    if encoding := _find_encoding(masks, label_space):
        return label_space.replace_encoding(encoding)
    masks_by_form = defaultdict(list)
    for mask in masks:
        masks_by_form[next(x.form for x in mask.counts if x.form != "named")].append(mask)
    encodings = {
        form: _find_encoding(group, label_space) or _find_closest_encoding(group, label_space)
        for form, group in sorted(masks_by_form.items())
    }
    return replace(label_space, rules=tuple(encodings.items()))


def record_usual_pixels(masks: Collection[MaskStatistics], label_space: LabelSpace) -> LabelSpace:
    """Return the label space with each class's most frequent value, in the most frequent form.

    Args:
        masks, label_space: as for `detect_encodings`, with its result.
    """
    by_frequency = [pixel for pixel, _ in sum_counts(masks).most_common()]
    if not by_frequency:
        return label_space
    form = by_frequency[0].form
    observed = {label_space.decode_pixel(x): x for x in reversed(by_frequency) if x.form == form}
    declared = label_space.replace_encoding(label_space.get_encoding(form)).get_mask_values()
    usual_pixels = (observed.get(label, pixel) for label, pixel in enumerate(declared))
    return replace(label_space, usual_pixels=tuple(usual_pixels))


def describe_encodings(masks: Collection[MaskStatistics], label_space: LabelSpace) -> list[str]:
    """Return a sentence for each encoding and each no-data value.

    Args:
        masks, label_space: as for `record_usual_pixels`.
    """
    lines = []
    for form, encoding in label_space.rules:
        subject = f"{form.capitalize()} masks" if form else "Masks"
        channel = "from their alpha channel, " if encoding.startswith("alpha ") else ""
        lines.append(f"{subject}: {channel}{_DESCRIPTIONS[encoding.removeprefix('alpha ')]}.")
    for pixel in sum_counts(masks):
        if pixel.is_nodata and (label := label_space.decode_pixel(pixel)) != UNKNOWN:
            is_ignored = label == label_space.ignore
            meaning = "ignored" if is_ignored else f"the class {label_space.names[label]}"
            lines.append(f"The masks' no-data value, {pixel.value}, is {meaning}.")
    return list(dict.fromkeys(lines))


def sum_counts(masks: Iterable[MaskStatistics]) -> Counter[Pixel]:
    """Return the total count of each value that is not a class name."""
    totals: Counter[Pixel] = Counter()
    for mask in masks:
        totals.update({pixel: n for pixel, n in mask.counts.items() if pixel.form != "named"})
    return totals


def _get_intensity(pixel: Pixel) -> int:
    """The displayed grey level or, if the pixel is translucent, its alpha. 0 for other colors."""
    if pixel.alpha < 255:
        return pixel.alpha
    return pixel.color[0] if pixel.color and len(set(pixel.color)) == 1 else 0


def _find_encoding(masks: Sequence[MaskStatistics], label_space: LabelSpace) -> str:
    totals = sum_counts(masks)
    if all(pixel.form == "bands" for pixel in totals):
        # Where no band is set is the background, so without such pixels it has a band too.
        return "values" if any(pixel.value == 0 for pixel in totals) else "bands"
    if _is_encoded_in_alpha(totals, label_space):
        alpha_masks = [
            mask._replace(
                counts={Pixel("grey", x.alpha, (x.alpha,) * 3): n for x, n in mask.counts.items()}
            )
            for mask in masks
        ]
        return f"alpha {_find_encoding(alpha_masks, label_space) or 'values'}"
    # With `* ignore` any encoding would fit, so that line applies only after one is chosen.
    strict_space = replace(label_space, ignores_other_values=False, ignores_other_colors=False)
    fitting = {}
    for encoding in _list_candidates(totals, strict_space):
        labels = {pixel: strict_space.decode_pixel(pixel, encoding) for pixel in totals}
        if UNKNOWN not in labels.values() and not _ignores_foreground(masks, labels, label_space):
            fitting[encoding] = labels
    has_both = "colors" in fitting and "values" in fitting
    if label_space.values and has_both and fitting["values"] != fitting["colors"]:
        raise UserError(
            "The masks fit both the numbers and the colours in the class list, but the two name "
            "different classes. Keep the one that is right, and remove the other from every line."
        )
    if not fitting:
        return _find_binary_encoding(masks, totals, label_space)
    first = next(iter(fitting))
    return "values" if first == "levels" and fitting.get("values") == fitting[first] else first


def _is_encoded_in_alpha(pixels: Collection[Pixel], label_space: LabelSpace) -> bool:
    colors = {pixel.color for pixel in pixels}
    visible_colors = {pixel.color for pixel in pixels if pixel.alpha}
    if len({pixel.alpha for pixel in pixels}) > 1 and len(visible_colors) == 1:
        are_class_colors = colors <= label_space.color_to_label.keys()
        if len(colors) == 1 or (len(label_space) == 2 and not are_class_colors):
            return True
    if conflicts := visible_colors & {x.color for x in pixels if not x.alpha and x.form == "color"}:
        raise UserError(
            f"The masks show the colour {format_truncated_list(conflicts)} both opaque and "
            "transparent, beside others. Export them without transparency."
        )
    return False


def _list_candidates(pixels: Collection[Pixel], label_space: LabelSpace) -> list[str]:
    candidates = ["colors", "levels", "values"]
    if {(pixel.value, pixel.color) for pixel in pixels} == {(0, WHITE), (255, BLACK)}:
        fits_colors = all(label_space.decode_pixel(x, "colors") != UNKNOWN for x in pixels)
        if fits_colors and not label_space.values:
            raise UserError(
                "The masks show their value 255 as black, as Fiji saves them, so a colour in "
                "classes.txt may mean what is shown or what is stored. Number the lines with the "
                f"stored values instead: `0 {label_space.names[0]}` and "
                f"`255 {label_space.names[-1]}`."
            )
        candidates = ["values"]
    return candidates if _are_indices_labels(pixels, label_space) else candidates[:-1]


def _are_indices_labels(pixels: Collection[Pixel], label_space: LabelSpace) -> bool:
    """False if each file has its own palette order, or if a color names another class."""
    entries = {(x.value, x.color) for x in pixels if x.form == "palette" and x.color}
    is_recolored = len({index for index, _ in entries}) < len(entries)
    is_renumbered = len({color for _, color in entries}) < len(entries)
    if is_recolored and (is_renumbered or not label_space.values):
        return False
    for index, color in entries:
        by_index = label_space.value_to_label.get(index or 0)
        by_color = label_space.color_to_label.get(color)
        if by_color not in (None, label_space.ignore, by_index) and by_index != label_space.ignore:
            return False
    return True


def _ignores_foreground(
    masks: Sequence[MaskStatistics], labels: Mapping[Pixel, int], label_space: LabelSpace
) -> bool:
    """Return whether white is ignored only by default, in masks where it is the object."""
    is_declared = {255, 65535} & set(
        label_space.ignored_values
    ) or WHITE in label_space.ignored_colors
    if is_declared or len(label_space) != 2:
        return False
    ignored = {
        x
        for x in labels
        if labels[x] == label_space.ignore and (x.color == WHITE or x.value == 65535)
    }
    foreground = {pixel for pixel, label in labels.items() if label == 1}
    white_only_count = sum(
        bool(ignored & x.counts.keys()) > bool(foreground & x.counts.keys()) for x in masks
    )
    mixed_count = sum(
        bool(ignored & x.counts.keys() and foreground & x.counts.keys()) for x in masks
    )
    if _are_stray(ignored, foreground, masks):
        return False
    # One file with both values does not show that white means something else in all the others.
    is_outvoted = white_only_count > 2 * mixed_count and mixed_count <= 1
    return is_outvoted or _are_stray(foreground, ignored, masks)


def _are_stray(pixels: set[Pixel], reference: set[Pixel], masks: Sequence[MaskStatistics]) -> bool:
    counts = [
        sum(mask.counts.get(pixel, 0) for pixel in pixels & mask.counts.keys()) for mask in masks
    ]
    reference_count = sum(mask.counts[x] for mask in masks for x in reference & mask.counts.keys())
    is_rare = 0 < sum(counts) <= _MAX_STRAY_FRACTION * reference_count
    return is_rare and max(counts) <= _MAX_STRAY_PIXELS_PER_FILE


def _find_binary_encoding(
    masks: Sequence[MaskStatistics], totals: Counter[Pixel], label_space: LabelSpace
) -> str:
    """For two classes that are declared black and white, or that have no colors or values."""
    is_unconstrained = not label_space.has_color_masks and not label_space.values
    is_declared = set(label_space.colors) == {BLACK, WHITE} or set(label_space.values) == {0, 255}
    if len(label_space) != 2 or not (is_unconstrained or is_declared) or label_space.ignored_values:
        return ""
    is_jpeg = any(pixel.form == "jpeg" for pixel in totals)
    is_grey = all(pixel.color == (pixel.value,) * 3 for pixel in totals)
    values = {
        x.color if x.value is None else x.value for x in totals if not (x.is_nodata and x.value)
    }
    nonzero_values = values - {0, BLACK}
    white = {pixel for pixel in totals if pixel.value == 255}
    if is_grey and _are_stray({x for x in totals if x.value not in (0, 255)}, white, masks):
        return "threshold"
    if not is_jpeg and _are_indices_labels(totals, label_space):
        if len(nonzero_values) == 1 and len(values) == 2:
            return "binary" if is_unconstrained or nonzero_values <= {1, 255, 65535} else ""
        if nonzero_values == {1, 255}:
            background, foreground = label_space.names
            raise UserError(
                "Some masks hold 0 and 1, and others 0 and 255. If both are the object, write "
                f"`0 {background}`, `1 {foreground}` and `255 {foreground}` in classes.txt; if 255 "
                "is to be ignored, add the line `255 ignore`."
            )
    mid_grey_count = sum(count for pixel, count in totals.items() if pixel.value in _MID_GREYS)
    is_antialiased = is_jpeg or (len(values) >= 6 and mid_grey_count > 0)
    has_flat_grey = sum(mask.flat_grey_count for mask in masks) > 0.1 * mid_grey_count
    reaches_white = any((pixel.value or 0) >= _MID_GREYS.stop for pixel in totals)
    return "threshold" if is_grey and is_antialiased and reaches_white and not has_flat_grey else ""


def _find_closest_encoding(masks: Sequence[MaskStatistics], label_space: LabelSpace) -> str:
    totals = sum_counts(masks)
    strict_space = replace(label_space, ignores_other_values=False, ignores_other_colors=False)

    def count_known_pixels(encoding: str) -> int:
        return sum(
            n for x, n in totals.items() if strict_space.decode_pixel(x, encoding) != UNKNOWN
        )

    if any(x.value is None for x in totals) or not _are_indices_labels(totals, label_space):
        return "colors"
    return max(["values", "colors"], key=count_known_pixels)
