"""Text files that list the images of a split."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...utils.errors import UserError, format_truncated_list
from ...utils.file_io import read_text
from ..file_matching import fold_name, list_endings, split_suffix
from ..readers.images import IMAGE_SUFFIXES
from .conventions import LABEL_WORDS, find_split_word, locate_file
from .file_index import File, FileIndex, Parts, split_path
from .manifest import SPLIT_BY_WORD, Source

_LIST_WORDS = {"list", "set", "split", "autosplit", "files", "images", "ids", "names"}
# Of a list that covers several splits, which is used only if there is none for training.
_UNSPLIT_STEMS = ("trainval", "default")


class Entry(NamedTuple):
    line_number: int
    text: str
    parts: Parts  # folded, without an image extension


def read_entries(file: File) -> list[Entry]:
    """Each line is an image's name or path, which its label's path may follow."""
    entries = []
    for line_number, line in enumerate(read_text(file.path).splitlines(), 1):
        text = line.strip().strip('"').replace("\\", "/")
        if not text or text.startswith("#"):
            continue
        ends = (match.start() for match in re.finditer(r'"?[\s,;]|$', text))
        paths = (text[:end] for end in ends if split_suffix(text[:end])[1] in IMAGE_SUFFIXES)
        path = next((os.path.splitext(path)[0] for path in paths), text)
        entries.append(Entry(line_number, text, split_path(fold_name(path)) or (text,)))
    return entries


class EntryMatcher:
    """Finds the image that an entry names, among images whose root may differ from the list's."""

    def __init__(self, image_paths: Iterable[str]) -> None:
        self._paths_by_stem = defaultdict(list)
        self._paths_by_short_stem = defaultdict(list)
        for path in dict.fromkeys(image_paths):
            stem = fold_name(split_suffix(path)[0])
            self._paths_by_stem[stem].append(path)
            for ending in list_endings(stem):
                if not re.fullmatch(r".\d{1,3}|.[1-9]\d*", ending):  # a number is part of the id
                    self._paths_by_short_stem[stem.removesuffix(ending)].append(path)

    def find_paths(self, entry: Entry) -> list[str]:
        """Return the paths that share the most trailing names with the entry."""
        stem = entry.parts[-1]
        paths = self._paths_by_stem.get(stem) or self._paths_by_short_stem.get(stem, [])
        for depth, name in enumerate(reversed(entry.parts[:-1]), 2):
            matches = [x for x in paths if fold_name(x).split("/")[-depth:][0] == name]
            if not matches:
                break
            paths = matches
        return paths


def find_split_lists(index: FileIndex) -> dict[File, str]:
    """Return the split of each list: VOC's, or else those nearest to the root."""
    lists = {}
    for file in index.filter_by_suffix([".txt"]):
        words = set(re.findall(r"[a-z]+|\d+", file.stem.lower())) - _LIST_WORDS
        words -= {word for word in words if re.fullmatch(r"20\d\d", word)}
        is_list = len(words) == 1 and (
            words <= SPLIT_BY_WORD.keys() or words <= set(_UNSPLIT_STEMS)
        )
        directories = [name.lower() for name in file.directories]
        is_other_task = directories[-2:-1] == ["imagesets"] and directories[-1] != "segmentation"
        if is_list and not is_other_task and locate_file(file).role not in LABEL_WORDS:
            lists[file] = find_split_word(file.stem)

    def get_rank(file: File) -> tuple[bool, int]:
        return "imagesets" not in map(str.lower, file.directories), len(file.directories)

    best_rank = min(map(get_rank, lists), default=None)
    lists = {file: split for file, split in lists.items() if get_rank(file) == best_rank}
    if "train" in lists.values():
        return {file: split for file, split in lists.items() if split}
    return {file: split or "train" for file, split in lists.items()}


def apply_split_lists(index: FileIndex, sources: Sequence[Source]) -> list[Source]:
    """Give each split that has a list file the sources of its entries.

    Args:
        index: has the list files.
        sources: a proposal. Those of other splits are kept.
    """
    if any(source.list for source in sources):
        return list(sources)
    listed: list[Source] = []
    for file, split in find_split_lists(index).items():
        assigned = assign_list(index, sources, file, split)
        if not assigned and not any(source.split for source in sources) and read_entries(file):
            examples = format_truncated_list((entry.text for entry in read_entries(file)), 3)
            raise UserError(
                f"{file.path} lists {examples}, but no image has such a name. Correct it."
            )
        listed += assigned
    listed_splits = {source.split for source in listed}
    return listed + [x for x in sources if (x.split or "train") not in listed_splits]


def assign_list(
    index: FileIndex, sources: Sequence[Source], file: File, split: str
) -> list[Source]:
    """Return copies, restricted to a list, of the sources that hold its images.

    Args:
        index: has the images.
        sources: a proposal. Those that already have ``split`` suffice if they hold all entries.
        file, split: the list and its split.
    """
    entries = read_entries(file)

    def count_matches(candidates: Sequence[Source]) -> int:
        directories = {source.images or "." for source in candidates}
        files = (x for path in directories for _, x in index.list_matches(path, IMAGE_SUFFIXES))
        matcher = EntryMatcher(image.path for image in files)
        return sum(bool(matcher.find_paths(entry)) for entry in entries)

    own_sources = [source for source in sources if source.split == split]
    if count_matches(own_sources) < count_matches(sources):
        own_sources = list(sources)
    return [
        replace(source, split=split, list=file.relative_path)
        for source in own_sources
        if count_matches([source])
    ]
