"""Formats with one mask file for each image."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ...utils.errors import UserError
from ...utils.sequences import subsample_evenly
from ..file_matching import fold_name
from ..label_space import BACKGROUND_NAMES
from ..readers.images import IMAGE_SUFFIXES, open_file, read_pil_pixels
from ..readers.rasters import Raster
from ..sample import Sample
from .base import DatasetFormat, SourceReader
from .conventions import (
    IMAGE_WORDS,
    LABEL_WORDS,
    Location,
    interpret_name,
    locate_file,
    pair_locations,
    propose_paired_sources,
    select_images,
)
from .file_index import File, FileIndex, join_path
from .manifest import Source

_MASK_ENDING = re.compile(r"(?<=.)[-_. ](masks?|labels?|seg|segmentation|gt|ann)$")
_CITYSCAPES_ENDING = re.compile(r"_gt(fine|coarse)_(labelids|labeltrainids|color)$")
_CITYSCAPES_IMAGE_ENDING = "_leftimg8bit"
_MAX_DIRECTORY_CANDIDATES = 12
_SAMPLE_FILE_COUNT = 3
_SAMPLE_SIZE = 1024


class MaskFormat(DatasetFormat):
    """Each pixel's value or color stands for a class."""

    name = "masks"

    def propose(self, index: FileIndex) -> list[Source]:
        files = index.filter_by_suffix(IMAGE_SUFFIXES)
        return (
            self._propose_directories(files, {})
            or self._propose_by_ending(files)
            or self._propose_by_extension(files)
            or self._propose_by_content(files)
        )

    def read(self, source: Source, reader: SourceReader) -> Iterator[Sample]:
        pairing = reader.pair_files(source, reader.list_label_files(source, IMAGE_SUFFIXES))
        for key, (image, mask) in pairing.pairs.items():
            yield reader.build_sample(source, image, mask.path, key)

    def _propose_directories(self, files: Sequence[File], roles: dict[str, str]) -> list[Source]:
        """Masks in a directory that is named for them. That of the images may have any name."""
        images, masks = find_images_and_masks(files, roles)
        pairs = pair_locations(images, masks)
        if masks and not pairs:
            for name in _list_unnamed_directories(x.file for x in images if not x.role):
                candidates = find_images_and_masks(files, roles | {name: IMAGE_WORDS[0]})
                pairs = max(pairs, pair_locations(*candidates), key=len)
        return propose_paired_sources(self.name, pairs)

    def _propose_by_ending(self, files: Sequence[File]) -> list[Source]:
        """Such as ``a_mask.png`` beside ``a.jpg``."""
        images = []
        masks_by_ending = defaultdict(list)
        for location in map(locate_file, files):
            if match := _MASK_ENDING.search(fold_name(location.file.stem)):
                masks_by_ending[match[0]].append(location)
            else:
                images.append(location)
        return [
            replace(source, label_suffix=ending)
            for ending, masks in masks_by_ending.items()
            for source in propose_paired_sources(self.name, pair_locations(images, masks))
        ]

    def _propose_by_extension(self, files: Sequence[File]) -> list[Source]:
        """Such as ``a.png`` beside ``a.jpg``."""
        locations_by_suffix = defaultdict(list)
        for file in files:
            locations_by_suffix[file.suffix].append(locate_file(file))
        for mask_suffix, masks in locations_by_suffix.items():
            images = {
                (x.file.directories, x.key): x
                for suffix, locations in locations_by_suffix.items()
                for x in locations
                if suffix != mask_suffix
            }
            pairs = [(images[k], x) for x in masks if (k := (x.file.directories, x.key)) in images]
            if 2 * len(pairs) > len(masks) and has_mask_content([x.file for _, x in pairs]):
                sources = propose_paired_sources(self.name, pairs)
                return [replace(source, label_suffix=mask_suffix) for source in sources]
        return []

    def _propose_by_content(self, files: Sequence[File]) -> list[Source]:
        """Masks in a directory of any name, such as ``masks_multiclass`` or ``1st_manual``."""
        unnamed_files = [file for file in files if not locate_file(file).role]
        for name in _list_unnamed_directories(unnamed_files):
            if has_mask_content([file for file in unnamed_files if name in file.directories]):
                other_files = [x for x in files if locate_file(x).role not in LABEL_WORDS]
                if sources := self._propose_directories(other_files, {name: LABEL_WORDS[0]}):
                    return sources
        return []


class InstanceMaskFormat(MaskFormat):
    """Each pixel's value or color is an object's id, and 0 is the background."""

    name = "instance_masks"

    def propose(self, index: FileIndex) -> list[Source]:
        return []  # the files do not say whether their values are classes

    def read(self, source: Source, reader: SourceReader) -> Iterator[Sample]:
        names = reader.class_list.names if reader.class_list else ["foreground"]
        object_names = [name for name in names if name.casefold() not in BACKGROUND_NAMES]
        if len(names) > 2 or not object_names:
            raise UserError(
                f"The format {self.name} has one class beside the background, but the classes are "
                f"{', '.join(names)}. Give `classes: [background, NAME]` in the manifest."
            )
        for sample in super().read(source, reader):
            yield replace(sample, instance_class=object_names[-1])


class CityscapesFormat(DatasetFormat):
    """Cityscapes' file names, with any classes. It proposes sources of the format ``masks``."""

    name = "cityscapes"

    def propose(self, index: FileIndex) -> list[Source]:
        images_by_id = defaultdict(list)
        masks_by_ending = defaultdict(list)
        for location in map(locate_file, index.filter_by_suffix(IMAGE_SUFFIXES)):
            stem = fold_name(location.file.stem)
            if match := _CITYSCAPES_ENDING.search(stem):
                masks_by_ending[match[0]].append((stem.removesuffix(match[0]), location))
            elif stem.endswith(_CITYSCAPES_IMAGE_ENDING):
                images_by_id[stem.removesuffix(_CITYSCAPES_IMAGE_ENDING)].append(location)
        if not masks_by_ending:
            return []
        ending = min(masks_by_ending, key=lambda x: ("coarse" in x, "color" in x, "train" in x))
        sources: dict[Source, None] = {}
        for image_id, mask in masks_by_ending[ending]:
            candidates = images_by_id[image_id]
            for image in [x for x in candidates if x.split == mask.split] or candidates:
                source = Source(
                    mask.split,
                    MaskFormat.name,
                    images=join_path(image.anchor or image.file.directories),
                    labels=join_path(mask.anchor or mask.file.directories),
                    image_suffix=_CITYSCAPES_IMAGE_ENDING,
                    label_suffix=ending,
                )
                sources[source] = None
        return list(sources)


def find_images_and_masks(
    files: Iterable[File], extra_roles: dict[str, str]
) -> tuple[list[Location], list[Location]]:
    """Return the images, and the files of each split's preferred label directory.

    Args:
        files: with image extensions.
        extra_roles: as for `locate_file`.
    """
    locations = [locate_file(file, extra_roles) for file in files]
    masks = [location for location in locations if location.role in LABEL_WORDS]
    best_ranks: dict[str, int] = defaultdict(lambda: len(LABEL_WORDS))
    for mask in masks:
        best_ranks[mask.split] = min(best_ranks[mask.split], LABEL_WORDS.index(mask.role))
    preferred_masks = [x for x in masks if LABEL_WORDS.index(x.role) == best_ranks[x.split]]
    return select_images(locations), preferred_masks


def has_mask_content(files: Sequence[File]) -> bool:
    """Return whether a sample of the files consists of flat regions, unlike photographs."""
    sample = subsample_evenly(files, _SAMPLE_FILE_COUNT)
    return 2 * sum(map(_is_piecewise_constant, sample)) > len(sample)


def _is_piecewise_constant(file: File) -> bool:
    try:
        image = open_file(file.path, page=0)
        if isinstance(image, Raster):
            pixels = image.read(size=[min(side, _SAMPLE_SIZE) for side in image.size])
        else:
            pixels = read_pil_pixels(image)
    except UserError:
        return False
    if file.suffix in (".jpg", ".jpeg"):  # only black and white survive the compression
        return bool(pixels.max() > 223 and ((pixels < 16) | (pixels > 239)).mean() > 0.95)
    flat_fraction = (pixels[:, 1:] == pixels[:, :-1]).all(2).sum() / pixels[..., 0].size
    return bool(flat_fraction > 0.9 or (flat_fraction > 0.6 and len(np.unique(pixels[::4])) <= 32))


def _list_unnamed_directories(files: Iterable[File]) -> list[str]:
    """Return the most populous directory names that mean neither a split nor a role."""
    counts = Counter(name for file in files for name in reversed(file.directories))
    names = [name for name, _ in counts.most_common() if not any(interpret_name(name))]
    return names[:_MAX_DIRECTORY_CANDIDATES]
