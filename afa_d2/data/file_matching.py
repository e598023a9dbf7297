"""Listing files, naming images, and pairing images with other files by name."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from ..utils.errors import UserError, format_truncated_list
from ..utils.file_io import find_free_name
from .readers.images import IMAGE_SUFFIXES

ImageType = TypeVar("ImageType")
LabelType = TypeVar("LabelType")

_SYSTEM_DIRECTORIES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}
_SEPARATOR = re.compile(r"[-_. ]")
_LEADING_WORD = re.compile(r"(?:^|(?<=/))[^\W\d_]+[-_. ]?(?=\d[^/]*$)")


class Pairing(Generic[ImageType, LabelType]):
    """The result of matching two mappings by their keys, in the order of the keys.

    Attributes:
        pairs: each common key's image and label.
        unlabeled: the images without a label.
        orphans: the labels without an image.
    """

    def __init__(self, images: Mapping[str, ImageType], labels: Mapping[str, LabelType]) -> None:
        self.pairs = {key: (images[key], labels[key]) for key in sorted(images) if key in labels}
        self.unlabeled = {key: images[key] for key in sorted(images) if key not in labels}
        self.orphans = {key: labels[key] for key in sorted(labels) if key not in images}


class Affixes(NamedTuple):
    """What the names on one side of a pairing have in addition to the image's id."""

    ending: str = ""
    has_leading_word: bool = False

    def strip(self, key: str) -> str:
        key = key.removesuffix(self.ending)
        return _LEADING_WORD.sub("", key) if self.has_leading_word else key


def infer_affixes(image_keys: Sequence[str], label_keys: Sequence[str]) -> tuple[Affixes, Affixes]:
    """Return the affixes of the images and of the labels that pair the most names.

    Args:
        image_keys, label_keys: folded relative paths without extensions.
    """

    def count_pairs(affixes: tuple[Affixes, Affixes]) -> int:
        image_ids = set(map(affixes[0].strip, image_keys))
        return len(image_ids.intersection(map(affixes[1].strip, label_keys)))

    if count_pairs((Affixes(), Affixes())) == min(len(image_keys), len(label_keys)):
        return Affixes(), Affixes()
    image_options = [Affixes(ending) for ending in _find_shared_endings(image_keys)]
    label_options = [Affixes(ending) for ending in _find_shared_endings(label_keys)]
    best = max(product(image_options, label_options), key=count_pairs)
    if count_pairs(best):
        return best
    # As in image_001 and mask_001.
    words = [{tuple(_LEADING_WORD.findall(x)) for x in keys} for keys in (image_keys, label_keys)]
    has_one_word_each = all(len(side) == 1 for side in words)
    return Affixes("", has_one_word_each), Affixes("", has_one_word_each)


def split_suffix(path: str | Path) -> tuple[str, str]:
    """Return a file's stem and its lower-case extension. ``.nii.gz`` is one extension."""
    stem, suffix = os.path.splitext(os.path.basename(path))
    if suffix.lower() == ".gz":
        stem, inner_suffix = os.path.splitext(stem)
        suffix = inner_suffix + suffix
    return stem, suffix.lower()


def fold_name(name: str) -> str:
    """Remove letter case and Unicode normalization form, which some file systems do not keep."""
    return unicodedata.normalize("NFC", name).casefold()


def walk_directories(
    root: Path, onerror: Callable[[OSError], None] | None = None
) -> Iterator[tuple[str, list[str], list[str]]]:
    """`os.walk` in sorted order, following links, without hidden and system files.

    Args:
        root: the directory to list.
        onerror: called for a directory that cannot be read.
    """
    for parent, directories, names in os.walk(root, onerror=onerror, followlinks=True):
        directories[:] = sorted(
            x for x in directories if x[0] != "." and x not in _SYSTEM_DIRECTORIES
        )
        for directory in directories:
            if (link := Path(parent, directory)).is_symlink():
                _check_link_cycle(link, Path(root))
        yield parent, directories, sorted(name for name in names if name[0] != ".")


def walk_files(directory: Path, suffixes: Collection[str] = IMAGE_SUFFIXES) -> Iterator[Path]:
    """Yield the files of `walk_directories` that have one of the extensions.

    Args:
        directory: searched recursively.
        suffixes: in lower case.
    """
    for parent, _, names in walk_directories(directory):
        yield from (Path(parent, name) for name in names if split_suffix(name)[1] in suffixes)


def assign_image_names(files: Sequence[str | Path]) -> list[str]:
    """Return each file's stem or, if it is not unique, a name such as ``directory_stem_jpg``."""
    paths = [os.path.abspath(file) for file in files]
    names = {path: split_suffix(path)[0] for path in paths}
    stem_counts = Counter(map(fold_name, names.values()))
    ambiguous_paths = sorted(x for x, stem in names.items() if stem_counts[fold_name(stem)] > 1)
    depth = len(Path(os.path.commonpath(ambiguous_paths)).parts) if ambiguous_paths else 0
    used_names = {stem for stem, count in stem_counts.items() if count == 1}
    for path in ambiguous_paths:
        long_name = _build_long_name(Path(path).parts[depth:])
        names[path] = find_free_name(lambda name: fold_name(name) not in used_names, long_name)
        used_names.add(fold_name(names[path]))
    return [names[path] for path in paths]


def match_files(
    images: Sequence[str | Path], files: Iterable[Path], other_names: Sequence[str] = ()
) -> list[Path | None]:
    """For each image, find the prediction file that is named after it and after no other image.

    Args:
        images: their paths.
        files: each is in an image's subdirectories, or has the name that `assign_image_names` gives
            it among these images or among more.
        other_names: one more name for each image.
    """
    files_by_tail = defaultdict(list)
    for file in files:
        for tail in _list_path_tails(file):
            files_by_tail[tail].append(file)
    image_tails = [_list_path_tails(image) for image in images]
    tail_counts = Counter(tail for tails in image_tails for tail in tails)
    tail_counts.update(fold_name(x) for x in other_names if fold_name(x) not in tail_counts)

    def match_image(index: int, name: str) -> Path | None:
        parts = Path(os.path.abspath(images[index])).parts
        aliases = [fold_name(other) for other in other_names[index : index + 1]]
        unique_tails = [x for x in [*image_tails[index], *aliases] if tail_counts[x] == 1]
        long_names = [fold_name(_build_long_name(parts[start:])) for start in range(1, len(parts))]
        # ``name`` is the shortest unique one, so a shorter one may be another image's.
        long_names = [x for x in long_names if len(x) >= len(name)]
        for key in [*unique_tails[:-1], fold_name(name), *long_names, *unique_tails[-1:]]:
            matches = files_by_tail.get(key, [])
            if len(matches) > 1:
                raise UserError(
                    f"{format_truncated_list(matches)} are named after the same image. Keep one."
                )
            if matches:
                return matches[0]
        return None

    return [match_image(index, name) for index, name in enumerate(assign_image_names(images))]


def list_endings(key: str) -> list[str]:
    """Return the parts of a stem from each of its last three separators on, shortest first."""
    stem = key.rpartition("/")[2]
    return [stem[match.start() :] for match in _SEPARATOR.finditer(stem, 1)][:-4:-1]


def _find_shared_endings(keys: Sequence[str]) -> list[str]:
    counts = Counter(ending for key in keys for ending in list_endings(key))
    endings = ["", *(ending for ending, count in counts.items() if 2 * count > len(keys))]
    common_ending = os.path.commonprefix([key[::-1] for key in keys])[::-1]  # noqa: RUF071
    if len(keys) > 1 and common_ending.isalpha():  # without a separator, as in 001gt
        endings.append(common_ending)
    return endings


def _check_link_cycle(link: Path, root: Path) -> None:
    target = link.resolve()
    for ancestor in link.parents[: len(link.parts) - len(root.parts)]:
        if ancestor.resolve().is_relative_to(target):
            raise UserError(f"{link} is a link back to {target}, which makes a loop. Remove it.")


def _list_path_tails(path: str | Path) -> list[str]:
    """``/a/b/x.png`` → ``a/b/x``, ``b/x`` and ``x``."""
    parts = [*Path(os.path.abspath(path)).parts[1:-1], split_suffix(path)[0]]
    return [fold_name("/".join(parts[start:])) for start in range(len(parts))]


def _build_long_name(parts: Sequence[str]) -> str:
    stem = split_suffix(parts[-1])[0]
    return "_".join([*parts[:-1], stem, *parts[-1][len(stem) + 1 :].split(".")])
