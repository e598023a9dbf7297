"""What directory names conventionally mean. Only proposals and split keys depend on this."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from ..file_matching import Pairing, fold_name, infer_affixes, split_suffix
from ..readers.images import IMAGE_SUFFIXES
from .file_index import File, Parts, join_path, split_path
from .manifest import SPLIT_BY_WORD, Source

IMAGE_WORDS = ("images", "image", "jpegimages", "imgs", "img", "imgdir", "frames", "rgb")
# Where a dataset has several of these, the first is proposed.
LABEL_WORDS = (
    *("masks", "mask", "segmentationclasspng", "segmentationclass", "labels", "label"),
    *("annotations", "annotation", "anndir", "annot", "ann", "groundtruth", "gt", "seg"),
)
# As in nnU-Net's imagesTr and labelsTs.
_ABBREVIATED_SPLITS = {"tr": "train", "ts": "test"}
# This many sources that differ in one directory name are proposed as one, with a wildcard.
_MIN_WILDCARD_SOURCES = 4


class Location(NamedTuple):
    """A file, with the meaning of its directories.

    Attributes:
        split, role: the split and the word of `IMAGE_WORDS` or `LABEL_WORDS` that they name.
        anchor: the directories up to the last one that names either.
        inner_count: how many of those name neither.
        key: the directories that name neither, and the stem, folded.
    """

    file: File
    split: str
    role: str
    anchor: Parts
    inner_count: int
    key: str


def locate_file(file: File, extra_roles: Mapping[str, str] | None = None) -> Location:
    """Interpret a file's directories.

    Args:
        file: any.
        extra_roles: the role of further directory names.
    """
    roles = tuple(extra_roles.items()) if extra_roles else ()
    split, role, anchor, inner_count, prefix = _interpret_directories(file.directories, roles)
    return Location(file, split, role, anchor, inner_count, prefix + fold_name(file.stem))


def select_images(locations: Iterable[Location]) -> list[Location]:
    """Return those in image directories if there are any, or else all outside label directories."""
    candidates = [location for location in locations if location.role not in LABEL_WORDS]
    return [location for location in candidates if location.role] or candidates


def strip_image_suffix(key: str) -> str:
    """``a.jpg`` → ``a``, for label files such as ``a.jpg.json``."""
    suffix = split_suffix(key)[1]
    return key.removesuffix(suffix) if suffix in IMAGE_SUFFIXES else key


def group_by_split(
    images: Sequence[Location], labels: Sequence[Location]
) -> list[tuple[list[Location], list[Location]]]:
    """Return each split's images and labels; all together if only one side names splits."""
    uses_splits = any(x.split for x in images) and any(x.split for x in labels)
    groups: dict[str, tuple[list[Location], list[Location]]] = defaultdict(lambda: ([], []))
    for side, locations in enumerate((images, labels)):
        for location in locations:
            groups[location.split if uses_splits else ""][side].append(location)
    return list(groups.values())


def pair_locations(
    images: Sequence[Location], labels: Sequence[Location]
) -> list[tuple[Location, Location]]:
    pairs: list[tuple[Location, Location]] = []
    for split_images, split_labels in group_by_split(images, labels):
        label_keys = [strip_image_suffix(label.key) for label in split_labels]
        image_affixes, label_affixes = infer_affixes([x.key for x in split_images], label_keys)
        pairing = Pairing(
            {image_affixes.strip(image.key): image for image in split_images},
            dict(zip(map(label_affixes.strip, label_keys), split_labels, strict=True)),
        )
        pairs += pairing.pairs.values()
    return pairs


def propose_paired_sources(
    format_name: str, pairs: Iterable[tuple[Location, Location]]
) -> list[Source]:
    """Return the sources whose directories contain the pairs.

    Args:
        format_name: of the labels.
        pairs: an image and its label file.
    """
    sources: dict[Source, None] = {}
    unanchored_paths = []
    for image, label in pairs:
        if not (image.anchor or label.anchor):
            unanchored_paths += [x.file.directories for x in (image, label)]
            continue
        # In site/images/a and masks/site/a, both directories have to include the site.
        inner_count = max(image.inner_count, label.inner_count)
        images, labels = (
            join_path(x.file.directories[: len(x.anchor) + inner_count - x.inner_count])
            for x in (image, label)
        )
        sources[Source(image.split or label.split, format_name, images, labels)] = None
    if unanchored_paths:
        directory = join_path(os.path.commonprefix(unanchored_paths))  # noqa: RUF071
        sources[Source("", format_name, directory, directory)] = None
    return merge_with_wildcards(list(sources))


def select_main_sources(sources: Sequence[Source]) -> list[Source]:
    """Prefer those directly under the root, and those in a split. A copy is in neither."""

    def is_top_level(source: Source) -> bool:
        first_name = (*split_path(source.labels), "")[0]
        is_one_file = source.format in ("coco", "cvat", "via")
        return is_one_file or any(interpret_name(first_name))

    sources = list(filter(is_top_level, sources)) or sources
    if any(source.split == "train" for source in sources):
        return [source for source in sources if source.split]
    return list(sources)


def merge_with_wildcards(sources: Sequence[Source]) -> list[Source]:
    """Replace sources such as ``tile 1/images``, ``tile 2/images``, ... by ``*/images``."""
    groups = defaultdict(list)
    for source in sources:
        image_parts, label_parts = split_path(source.images), split_path(source.labels)
        names = [x for x in label_parts if x in image_parts and not any(interpret_name(x))]
        merged = source
        if names and image_parts.count(names[-1]) == label_parts.count(names[-1]) == 1:
            images, labels = (
                join_path("*" if part == names[-1] else part for part in parts)
                for parts in (image_parts, label_parts)
            )
            merged = replace(source, images=images, labels=labels)
        groups[merged].append(source)
    return [
        source
        for merged, group in groups.items()
        for source in ([merged] if len(group) >= _MIN_WILDCARD_SOURCES else group)
    ]


def get_split_key(file: File, source: Source) -> str:
    """Return an image's name without the directories that only say what it is.

    Its hash decides the automatic split, so a stored run relies on it not changing.
    """
    location = locate_file(file)
    image_directory = (*split_path(source.images), "")[-2:][0]
    is_role_like = image_directory and image_directory not in split_path(source.labels)
    if is_role_like and not location.role and not any(interpret_name(image_directory)):
        return locate_file(file, {image_directory: IMAGE_WORDS[0]}).key
    return location.key


def find_split_word(name: str) -> str:
    """Return the split that a name such as ``instances_val2017`` contains as a word, if any."""
    words = re.findall(r"[a-z]+", name.lower())
    return next((SPLIT_BY_WORD[word] for word in words if word in SPLIT_BY_WORD), "")


@cache
def interpret_name(directory_name: str) -> tuple[str, str]:
    """Return the split and the role in a name such as ``valid``, ``masks`` or ``train_images``."""
    name = re.sub(r"[\s_.-]|(?<=[a-z])20\d\d$", "", directory_name.lower())
    roles = IMAGE_WORDS + LABEL_WORDS
    if name in roles or name in SPLIT_BY_WORD:
        return SPLIT_BY_WORD.get(name, ""), name if name in roles else ""
    for word, split in (SPLIT_BY_WORD | _ABBREVIATED_SPLITS).items():
        for role in (name.removeprefix(word), name.removesuffix(word)):
            if role in roles:
                return split, role
    return "", ""


@cache
def _interpret_directories(
    directories: Parts, extra_roles: tuple[tuple[str, str], ...]
) -> tuple[str, str, Parts, int, str]:
    """Only the first name of a split and the first of a role count."""
    split = role = ""
    anchor_length = inner_count = 0
    other_names: list[str] = []
    for depth, name in enumerate(directories, 1):
        name_split, name_role = interpret_name(name)
        if name in dict(extra_roles):
            name_split, name_role = find_split_word(name), dict(extra_roles)[name]
        if (name_split or name_role) and not (name_split and split) and not (name_role and role):
            split, role = split or name_split, role or name_role
            anchor_length, inner_count = depth, len(other_names)
        else:
            other_names.append(f"{fold_name(name)}/")
    return split, role, directories[:anchor_length], inner_count, "".join(other_names)
