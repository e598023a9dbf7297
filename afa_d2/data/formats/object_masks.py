"""The format with one binary mask file for each class or object of an image."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import cv2
import numpy as np

from ...utils.errors import UserError, format_truncated_list
from ..file_matching import fold_name
from ..label_space import Pixel
from ..readers.geometry import Bitmap, Geometry, Size
from ..readers.images import IMAGE_SUFFIXES, open_file
from ..readers.labels import check_same_size
from ..readers.masks import decode_raw_mask
from ..readers.rasterization import Annotations, Shape
from ..sample import Sample
from .base import DatasetFormat, SourceReader
from .conventions import get_split_key, group_by_split, pair_locations, propose_paired_sources
from .file_index import File, FileIndex, Parts
from .manifest import Source
from .masks import find_images_and_masks

Item = TypeVar("Item")


@dataclass(frozen=True)
class MaskFile(Geometry):
    """The bright or opaque pixels of a file."""

    path: str

    def resolve(self, image_size: Size) -> Bitmap:
        raw_mask = decode_raw_mask(open_file(self.path), self.path)
        check_same_size(raw_mask.size, image_size, self.path, "its image")
        has_alpha = any(pixel.alpha < 255 for pixel in raw_mask.pixels)
        levels = np.array([x.alpha if has_alpha else _get_intensity(x) for x in raw_mask.pixels])
        is_soft = levels.max() >= 128 or raw_mask.pixels[0].form == "jpeg"
        is_inside = levels >= max(levels.max() / 2, 32) if is_soft else levels > 0
        mask = raw_mask.apply_lookup_table(is_inside.astype(np.uint8))
        left, top, width, height = cv2.boundingRect(mask)
        return Bitmap(mask[top : top + height, left : left + width] > 0, top, left)


class ObjectMaskFormat(DatasetFormat):
    """``<image>-<class>-<n>``, ``<class>/<image>``, or a directory of masks for each image."""

    name = "object_masks"

    def propose(self, index: FileIndex) -> list[Source]:
        images, masks = find_images_and_masks(index.filter_by_suffix(IMAGE_SUFFIXES), {})
        single_pair_count = len(pair_locations(images, masks))
        if 2 * (single_pair_count + (single_pair_count < len(images))) > len(masks):
            return []
        pairs = []
        for split_images, split_masks in group_by_split(images, masks):
            images_by_key = _index_images({image.key: image for image in split_images})
            for mask in split_masks:
                if match := _find_image(mask.key, images_by_key):
                    pairs.append((match[0], mask))
        # A few masks without an image are reported when they are read.
        return propose_paired_sources(self.name, pairs) if len(pairs) > 0.8 * len(masks) else []

    def read(self, source: Source, reader: SourceReader) -> Iterator[Sample]:
        if self.name not in reader.decisions:
            sources = [x for x in reader.manifest.sources if x.format == self.name]
            groups = [masks for x in sources for masks in _group_masks(x, reader).values()]
            qualifiers = [qualifier for masks in groups for qualifier, _ in masks]
            listed_names = reader.class_list.names if reader.class_list else ()
            reader.decisions[self.name] = _name_classes(
                set(qualifiers), listed_names, len(qualifiers)
            )
        class_names = reader.decisions[self.name]
        for image, masks in _group_masks(source, reader).items():
            shapes = [
                Shape(class_names[qualifier], MaskFile(mask.path), object_id)
                for object_id, (qualifier, mask) in enumerate(masks, 1)
            ]
            paths = [mask.path for _, mask in masks] or [image.path]
            yield Sample(
                image.path,
                paths[0],
                get_split_key(image, source),
                annotations=Annotations(paths[0], shapes, sorts_by_area=True),
                extra_paths=paths[1:],
            )


def _group_masks(source: Source, reader: SourceReader) -> dict[File, list[tuple[str, File]]]:
    """Return each image's masks, with their qualifiers."""
    images = {_build_key(parts, file): file for parts, file in reader.list_images(source)}
    images_by_key = _index_images(images)
    masks_by_image: dict[File, list[tuple[str, File]]] = {image: [] for image in images.values()}
    for parts, mask in reader.list_label_files(source, IMAGE_SUFFIXES):
        if match := _find_image(_build_key(parts, mask), images_by_key):
            masks_by_image[match[0]].append((match[1], mask))
        else:
            reader.orphans.append((source.split, mask.path))
    return masks_by_image


def _build_key(directories: Parts, file: File) -> str:
    return fold_name("/".join([*directories, file.stem]))


def _index_images(images: Mapping[str, Item]) -> dict[str, Item]:
    """Add the key of its directory for each image that is alone in one."""
    counts = Counter(key.rpartition("/")[0] for key in images)
    directory_keys = {key.rpartition("/")[0]: image for key, image in images.items()}
    return dict(images) | {key: x for key, x in directory_keys.items() if counts[key] == 1}


def _find_image(mask_key: str, images: Mapping[str, Item]) -> tuple[Item, str] | None:
    """Return a mask's image, and the qualifier that its key has beside the image's."""
    directories, _, stem = mask_key.rpartition("/")
    parent, _, directory = directories.rpartition("/")
    candidates = [(f"{parent}/{stem}".lstrip("/"), directory)]
    for match in reversed(list(re.finditer(r"[-_. /]", mask_key))):
        candidates.append((mask_key[: match.start()], mask_key[match.end() :]))
    if not directories:
        candidates.append(("", stem))
    return next(((images[key], x) for key, x in candidates if x and key in images), None)


def _name_classes(
    qualifiers: Collection[str], listed_names: Sequence[str], file_count: int
) -> dict[str, str]:
    """Return each qualifier's class: a listed one that it contains, or else its own words."""

    def join_words(text: str) -> str:
        return " ".join(["", *re.findall(r"[^\W_]+", fold_name(text)), ""])

    labels = {
        qualifier: re.sub(r"^\d+([-_. /]+|$)|[-_. /]*\d+$|\bmasks?\b", "", qualifier).strip("-_. /")
        for qualifier in qualifiers
    }
    label_count = len(set(labels.values()))
    is_one_class = label_count == 1 or 2 * label_count > max(file_count, 8)  # or they are ids
    longest_first = sorted(listed_names, key=len, reverse=True)
    names = {}
    for qualifier, label in labels.items():
        words = join_words(qualifier)
        matches = (
            x for x in longest_first if join_words(x) in words or join_words(x) == join_words(label)
        )
        if name := next(matches, ""):
            names[qualifier] = name
        elif is_one_class and len(listed_names) > 2:
            raise UserError(
                f"A mask's name ends in {qualifier!r}, which names none of the classes "
                f"{format_truncated_list(listed_names)}. Name the files <image>-<class>-<number>."
            )
        elif is_one_class and listed_names:
            names[qualifier] = listed_names[-1]
        else:
            names[qualifier] = (
                label if label and (label_count == 1 or not is_one_class) else "foreground"
            )
    return names


def _get_intensity(pixel: Pixel) -> int:
    if pixel.color and pixel.form != "grey":
        return max(pixel.color)
    return max(pixel.color or (1,)) if pixel.value else 0
