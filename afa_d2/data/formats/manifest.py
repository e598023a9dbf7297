"""The manifest, which states where a dataset's images and labels are and how they are read."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from ...utils.errors import UserError
from .yaml_text import read_yaml

MANIFEST_NAME = "afa_dataset.yaml"
SPLITS = ("train", "val", "test")
SPLIT_BY_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
FORMAT_NAMES = (
    *("masks", "instance_masks", "object_masks"),
    *("coco", "yolo", "labelme", "cvat", "via", "supervisely", "vector"),
)

_CHOICES = {
    "format": FORMAT_NAMES,
    "unlabelled_pixels": ("auto", "background", "ignore"),
    "empty_images": ("auto", "background", "skip"),
}
_PATH_KEYS = ("images", "labels", "list", "names")
# These may be given at the top level, as the default for all sources.
_INHERITED_KEYS = ("format", "unlabelled_pixels", "empty_images", "class_property", "names")
_MASK_FORMATS = ("masks", "instance_masks")
_SHAPE_FORMATS = tuple(name for name in FORMAT_NAMES if name not in _MASK_FORMATS)
# The keys that only some formats read.
_FORMATS_BY_KEY = {
    "label_suffix": _MASK_FORMATS,
    "image_suffix": _MASK_FORMATS,
    "names": ("yolo",),
    "subset": ("cvat",),
    "layer": ("vector",),
    "class_property": ("vector", "via"),
    "unlabelled_pixels": _SHAPE_FORMATS,
    "empty_images": _SHAPE_FORMATS,
}


@dataclass(frozen=True)
class Source:
    """One group of images and labels. docs/manifest.md describes each key.

    Attributes:
        split: one of `SPLITS`. Empty in a proposal whose paths name none.
        images, labels, list, names: relative to the root, with forward slashes.
        class_property: None selects it from the annotations; empty means one class.
    """

    split: str
    format: str
    images: str = ""
    labels: str = ""
    list: str = ""
    image_suffix: str = ""
    label_suffix: str = ""
    names: str = ""
    subset: str = ""
    layer: str = ""
    class_property: tuple[str, ...] | None = None
    unlabelled_pixels: str = "auto"
    empty_images: str = "auto"


@dataclass(frozen=True)
class Manifest:
    """
    Attributes:
        classes: a class list's relative path, names in order or by mask value, or None to look for
            a class list.
        path: of the file that it was read from. None if it was detected.
    """

    root: Path
    sources: Sequence[Source]
    classes: str | list[str] | dict[str, str] | None = None
    exclude: Sequence[str] = ()
    path: Path | None = None


def read_manifest(path: Path) -> Manifest:
    content = _fold_keys(
        read_yaml(path), ("root", "splits", "classes", "exclude", *_INHERITED_KEYS), path
    )
    root_text = _require_text(content.get("root", "."), "root", path).replace("\\", "/")
    root = Path(os.path.realpath(path.parent / os.path.expanduser(root_text)))
    if not root.is_dir():
        raise UserError(f"{path}: root is {root}, which is no directory. Correct it, or remove it.")
    defaults = {key: content[key] for key in _INHERITED_KEYS if key in content}
    sources = []
    for word, entries in _fold_keys(content.get("splits", {}), tuple(SPLIT_BY_WORD), path).items():
        for entry in _convert_to_list(entries):
            sources.append(_parse_source(entry, SPLIT_BY_WORD[word], defaults, root, path))
    if not sources:
        raise UserError(
            f"{path} has no sources. Add `splits:` and, indented below it, a line such as "
            "`train: {images: photos, labels: masks}`."
        )
    for key in defaults.keys() & _FORMATS_BY_KEY.keys():
        is_read = any(source.format in _FORMATS_BY_KEY[key] for source in sources)
        if not is_read and defaults[key] not in ("auto", "background"):
            raise _build_unused_key_error(key, sources[0].format, path)
    exclude = [
        _parse_path(x, "exclude", root, path) for x in _convert_to_list(content.get("exclude"))
    ]
    return Manifest(
        root, sources, _parse_classes(content.get("classes"), root, path), exclude, path
    )


def dump_manifest(manifest: Manifest, includes_root: bool = True) -> str:
    """Return YAML that `read_manifest` reads back.

    Args:
        manifest: with a split for each source.
        includes_root: if False, the text is valid only in the root directory.
    """
    common_format = manifest.sources[0].format
    root_lines = [_dump_entry("root", str(manifest.root))] if includes_root else []
    lines = [f"format: {common_format}", *root_lines, "splits:"]
    for split in SPLITS:
        sources = [source for source in manifest.sources if source.split == split]
        if sources:
            lines.append(f"  {split}:")
            lines += [f"    - {_dump_source(source, common_format)}" for source in sources]
    if manifest.classes:
        lines.append(_dump_entry("classes", manifest.classes))
    if manifest.exclude:
        lines.append(_dump_entry("exclude", list(manifest.exclude)))
    return "".join(f"{line}\n" for line in lines)


def _dump_source(source: Source, common_format: str) -> str:
    values: dict[str, Any] = {} if source.format == common_format else {"format": source.format}
    for field in fields(source)[2:]:
        if (value := getattr(source, field.name)) != field.default:
            values[field.name] = list(value) if isinstance(value, tuple) else value
    return _dump_flow(values)


def _dump_entry(key: str, value: Any) -> str:
    return f"{key}: {_dump_flow([value])[1:-1]}"


def _dump_flow(value: Any) -> str:
    options = {"default_flow_style": True, "allow_unicode": True, "sort_keys": False}
    return yaml.safe_dump(value, width=1 << 30, **options).strip()  # type: ignore[call-overload]


def _parse_source(
    entry: Any, split: str, defaults: dict[str, Any], root: Path, path: Path
) -> Source:
    own_values = _fold_keys(entry, tuple(field.name for field in fields(Source)[1:]), path)
    values = {"format": "masks", **defaults, **own_values}
    for key, value in values.items():
        if key == "class_property":
            values[key] = tuple(_require_text(x, key, path) for x in _convert_to_list(value))
        elif key in _PATH_KEYS:
            values[key] = _parse_path(value, key, root, path)
        elif key in _CHOICES:
            values[key] = _require_text(value, key, path).lower()
            if values[key] not in _CHOICES[key]:
                choices = ", ".join(_CHOICES[key])
                raise UserError(f"{path}: {key} is {value!r}; set it to one of {choices}.")
        else:
            values[key] = _require_text(value, key, path)
    for key, formats in _FORMATS_BY_KEY.items():
        if values["format"] not in formats:
            if key in own_values and values[key] not in ("auto", "background"):
                raise _build_unused_key_error(key, values["format"], path)
            values.pop(key, None)
    if "labels" not in values:
        raise UserError(
            f"{path}: a source of {split} has no `labels`. Give their directory or file."
        )
    return Source(split, **values)


def _parse_classes(value: Any, root: Path, path: Path) -> Any:
    if not value:
        return None
    if isinstance(value, str):
        return _parse_path(value, "classes", root, path)
    if isinstance(value, list):
        return [_require_text(name, "each entry of classes", path) for name in value]
    return {key: _require_text(name, f"classes: {key}", path) for key, name in value.items()}


def _parse_path(value: Any, key: str, root: Path, path: Path) -> str:
    text = os.path.expanduser(_require_text(value, key, path).replace("\\", "/"))
    if os.path.isabs(text):
        text = os.path.relpath(os.path.realpath(text), root)
    return Path(os.path.normpath(text)).as_posix()


def _fold_keys(mapping: Any, known_keys: Sequence[str], path: Path) -> dict[str, Any]:
    if not isinstance(mapping, dict):
        raise UserError(
            f"{path}: expected `key: value` pairs with keys among {', '.join(known_keys)}, got "
            f"{str(mapping)[:60]!r}."
        )
    folded = {}
    for key, value in mapping.items():
        name = key.strip().lower().replace("unlabeled", "unlabelled")
        if name not in known_keys:
            matches = get_close_matches(name, known_keys, 1)
            hint = f"Did you mean {matches[0]}?" if matches else f"Use {', '.join(known_keys)}."
            raise UserError(f"{path}: there is no key {key!r} at this level. {hint}")
        if name in folded:
            raise UserError(f"{path} has the key {name} twice. Keep one.")
        folded[name] = value
    return folded


def _convert_to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _require_text(value: Any, key: str, path: Path) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise UserError(f"{path}: {key} must be one non-empty string, got {str(value)[:60]!r}.")
    return value.strip()


def _build_unused_key_error(key: str, format_name: str, path: Path) -> UserError:
    hint = " For masks, name a value `ignore` under classes." * (key == "unlabelled_pixels")
    return UserError(f"{path}: {key} has no effect on the format {format_name}. Remove it.{hint}")
