"""The files under a dataset's root."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ...utils.errors import UserError
from ..file_matching import fold_name, split_suffix, walk_directories

Parts = tuple[str, ...]

_MAX_JSON_BYTES = 4 << 30
# Text that only an annotation file has. A file with it that does not parse is an error.
_ANNOTATION_SIGNATURE = re.compile(rb'"(shapes|annotations|features|objects|regions)"\s*:')


class File(NamedTuple):
    path: str  # absolute
    directories: Parts  # relative to the root
    stem: str
    suffix: str  # in lower case

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def relative_path(self) -> str:
        return "/".join([*self.directories, self.name])


class PathPattern:
    """A manifest's path, relative to the root. ``*`` matches within one name; case is ignored."""

    def __init__(self, text: str) -> None:
        self.parts = split_path(text)
        expressions = (".*".join(map(re.escape, fold_name(x).split("*"))) for x in self.parts)
        self._expressions = [re.compile(expression, re.DOTALL) for expression in expressions]

    def match(self, parts: Parts) -> Parts | None:
        """Return the names that ``*`` matched and those below the pattern; None if it differs."""
        if len(parts) < len(self.parts) or parts[len(self.parts) :][:1] == ("..",):
            return None
        triples = list(zip(self._expressions, self.parts, parts, strict=False))
        if not all(expression.fullmatch(fold_name(name)) for expression, _, name in triples):
            return None
        return (
            *(name for _, pattern, name in triples if "*" in pattern),
            *parts[len(self.parts) :],
        )


class FileIndex:
    """A list of files, in directory order, with a cache of their parsed JSON."""

    def __init__(self, root: Path, files: Sequence[File], json_cache: Any = None) -> None:
        self.root = root
        self.files = files
        self._json_cache: dict[str, Any] = {} if json_cache is None else json_cache

    def select_files(self, files: Iterable[File]) -> "FileIndex":
        return FileIndex(self.root, list(files), self._json_cache)

    def filter_by_suffix(self, suffixes: Collection[str]) -> list[File]:
        return [file for file in self.files if file.suffix in suffixes]

    def find_shallowest(self, name: str) -> list[File]:
        """Return the files of that name, in any letter case, that are nearest to the root."""
        files = [x for x in self._files_by_name.get(name, ()) if ".." not in x.directories]
        depth = min((len(file.directories) for file in files), default=0)
        return [file for file in files if len(file.directories) == depth]

    def find_by_name(self, name: str) -> list[File]:
        return self._files_by_name.get(fold_name(name), [])

    def find_file(self, relative_path: str) -> File | None:
        """Return the file at that path, preferring the exact letter case."""
        parts = split_path(relative_path)
        folded_path = fold_name("/".join(parts))
        namesakes = self.find_by_name(parts[-1]) if parts else []
        files = [file for file in namesakes if fold_name(file.relative_path) == folded_path]
        return min(files, key=lambda file: (*file.directories, file.name) != parts, default=None)

    def list_matches(
        self, pattern_text: str, suffixes: Collection[str]
    ) -> list[tuple[Parts, File]]:
        """Return the files that a manifest's path names.

        Args:
            pattern_text: a file, or a directory that is searched recursively.
            suffixes: the extensions to take from a directory.

        Returns:
            Each file with the directories that `PathPattern.match` gives for it.
        """
        if file := self.find_file(pattern_text):
            return [((), file)]
        pattern = PathPattern(pattern_text)
        matches = []
        for directories, files in self._files_by_directory.items():
            if (rest := pattern.match(directories)) is not None:
                matches += [(rest, file) for file in files if file.suffix in suffixes]
            elif len(directories) == len(pattern.parts) - 1 and "*" in pattern_text:
                for file in files:
                    rest = pattern.match((*directories, file.name))
                    if rest is not None and file.suffix in suffixes:
                        matches.append((rest[:-1] if "*" in pattern.parts[-1] else rest, file))
        return matches

    def read_json(self, file: File) -> Any:
        """Return the parsed content, or None for a file that is neither JSON nor an annotation."""
        if file.path not in self._json_cache:
            self._json_cache[file.path] = _parse_json(file)
        return self._json_cache[file.path]

    @cached_property
    def _files_by_directory(self) -> dict[Parts, list[File]]:
        return _group_files(self.files, lambda file: file.directories)

    @cached_property
    def _files_by_name(self) -> dict[str, list[File]]:
        return _group_files(self.files, lambda file: fold_name(file.name))


class Listing(NamedTuple):
    files: list[File]
    excluded_paths: list[str]
    unreadable_paths: list[str]


def list_files(root: Path, starts: Iterable[str] = (".",), exclude: Iterable[str] = ()) -> Listing:
    """Walk a dataset's directories.

    Args:
        root: which the other paths are relative to.
        starts: the files and directories to list.
        exclude: patterns of files and directories to leave out.
    """
    patterns = [PathPattern(text) for text in exclude]
    listing = Listing([], [], [])

    def is_included(parent: str, parts: Parts, name: str) -> bool:
        if any(pattern.match((*parts, name)) is not None for pattern in patterns):
            listing.excluded_paths.append(os.path.join(parent, name))
            return False
        return True

    for start in starts:
        path = Path(os.path.normpath(root / start))
        walk = walk_directories(path, lambda x: listing.unreadable_paths.append(x.filename))
        for parent, directories, names in (
            [(str(path.parent), [], [path.name])] if path.is_file() else walk
        ):
            parts = split_path(os.path.relpath(parent, root))
            directories[:] = [name for name in directories if is_included(parent, parts, name)]
            for name in names:
                if is_included(parent, parts, name):
                    listing.files.append(
                        File(os.path.join(parent, name), parts, *split_suffix(name))
                    )
    return listing


def split_path(text: str) -> Parts:
    return tuple(part for part in text.split("/") if part not in ("", "."))


def join_path(parts: Iterable[str]) -> str:
    return "/".join(parts) or "."


def summarize_files(files: Iterable[File], limit: int = 3) -> str:
    """Describe which directories hold what, as in ``train/ (12 .jpg, 12 .xml)``.

    Args:
        files: any.
        limit: the number of directories that are named.
    """
    descriptions = []
    for directories, group in _group_files(files, lambda file: file.directories).items():
        counts = Counter(file.suffix or "other" for file in group).most_common(3)
        descriptions.append(
            f"{join_path(directories)}/ ({', '.join(f'{n} {x}' for x, n in counts)})"
        )
    hidden_count = len(descriptions) - limit
    remainder = f" and {hidden_count} more directories" if hidden_count > 0 else ""
    return ", ".join(descriptions[:limit]) + remainder or "no files"


def read_bytes(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Replace or remove it.") from error


def _group_files(files: Iterable[File], get_key: Any) -> dict[Any, list[File]]:
    groups = defaultdict(list)
    for file in files:
        groups[get_key(file)].append(file)
    return groups


def _parse_json(file: File) -> Any:
    if os.path.exists(file.path) and os.path.getsize(file.path) > _MAX_JSON_BYTES:
        raise UserError(f"{file.path} is over the limit of {_MAX_JSON_BYTES >> 30} GB. Split it.")
    content = read_bytes(file.path)
    try:
        value = json.loads(content)
    except (RecursionError, ValueError) as error:
        # An export that failed leaves an empty file. So does a run that has logged nothing.
        is_failed_export = not content.strip() and file.name != "metrics.json"
        if file.suffix == ".json" and not (
            is_failed_export or _ANNOTATION_SIGNATURE.search(content)
        ):
            return None
        position = f" at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise UserError(
            f"{file.path} is not valid JSON in UTF-8{position}. It may be truncated; export it "
            "again."
        ) from error
    if isinstance(value, dict) and value.get("imageData"):
        value["imageData"] = True  # labelme's embedded image is read only when it is needed
    return value
