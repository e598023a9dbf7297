"""Finding and pairing the files of the registered datasets."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ...utils.errors import UserError, format_truncated_list
from ..catalog import Record
from ..file_matching import Pairing, split_suffix, walk_files
from ..readers.images import IMAGE_SUFFIXES
from ..sample import Sample


def get_datasets_root() -> Path:
    return Path(os.environ.get("DETECTRON2_DATASETS", "datasets")).expanduser()


def find_path(root: Path, *candidates: str) -> Path | None:
    """Return the first of the relative paths that exists under ``root``, in any letter case."""

    def follow_parts(path: Path, parts: tuple[str, ...]) -> Path | None:
        if not parts:
            return path
        children = sorted(path.iterdir()) if path.is_dir() else []
        matches = (child for child in children if child.name.lower() == parts[0].lower())
        return next(filter(None, (follow_parts(child, parts[1:]) for child in matches)), None)

    for candidate in candidates:
        if (root / candidate).exists():
            return root / candidate
        if path := follow_parts(root, Path(candidate).parts):
            return path
    return None


def require_directory(archive: str, *candidates: str) -> Path:
    """`find_path` under `get_datasets_root`, or an error that says which ``archive`` to unpack."""
    root = get_datasets_root()
    if path := find_path(root, *candidates):
        return path
    alternatives = f" (nor {', '.join(candidates[1:])})" if candidates[1:] else ""
    raise UserError(
        f"There is no {root.absolute() / candidates[0]}{alternatives}. Unpack {archive} there, or "
        "set DETECTRON2_DATASETS to the directory that holds your datasets."
    )


def index_files_by_id(
    directory: Path, *endings: str, suffixes: Collection[str] = IMAGE_SUFFIXES
) -> dict[str, Path]:
    """Return files by their stem without its ending.

    Args:
        directory: searched recursively.
        endings: a stem must have one of these. By default all files are taken.
        suffixes: the lower-case extensions to take.
    """
    files: dict[str, Path] = {}
    for path in walk_files(directory, suffixes):
        stem = split_suffix(path)[0]
        ending = next((x for x in endings or [""] if stem.endswith(x)), None)
        if ending is None:
            continue
        first_path = files.setdefault(stem.removesuffix(ending), path)
        if first_path != path:
            raise UserError(f"{first_path} and {path} have the same name. Rename or remove one.")
    return files


def require_files(directory: Path, archive: str, *endings: str) -> dict[str, Path]:
    """`index_files_by_id`, or an error that says which ``archive`` to unpack if there are none."""
    if files := index_files_by_id(directory, *endings):
        return files
    raise UserError(f"{directory} holds no *{''.join(endings[:1])} images. Unpack {archive} there.")


def require_counterparts(
    files: Mapping[str, Path], counterparts: Mapping[str, Any], directory: Path, archive: str
) -> None:
    """Raise `UserError` unless every file has a counterpart.

    Args:
        files, counterparts: by image id.
        directory, archive: where the counterparts are, and where they come from.
    """
    if missing := Pairing(files, counterparts).unlabeled:
        raise UserError(
            f"{directory} has nothing for {format_truncated_list(missing.values())}. Unpack "
            f"{archive} again, completely."
        )


def build_paired_records(
    images: Mapping[str, Path], masks: Mapping[str, Path] | None
) -> list[Record]:
    """Return a record for each id that has both files.

    Args:
        images: by image id.
        masks: by image id. None takes all images of an unlabeled split.
    """
    pairs = Pairing(images, dict.fromkeys(images, "") if masks is None else masks).pairs
    return [
        Sample(str(image), str(mask), key=image_id).build_record() | {"image_id": image_id}
        for image_id, (image, mask) in pairs.items()
    ]
