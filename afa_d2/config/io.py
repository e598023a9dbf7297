"""Reading, overriding and serializing configs.

yacs's own merging is not used, since it rejects ``0`` for a float, reads the directory name ``007``
as a number, and cannot tell a user's new section from a misspelled key.
"""

import os
from ast import literal_eval
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from importlib import resources
from itertools import accumulate
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode, get_cfg

from ..utils.dataset_names import get_display_name
from ..utils.errors import UserError
from ..utils.file_io import read_text
from .defaults import FORMAT_VERSION, add_afa_keys, get_default_device
from .migration import migrate_config
from .nodes import DATASET_LISTS, copy_config, flatten_config, set_key
from .validation import check_values

AddKeys = Callable[[CfgNode], None]

_PATH_KEYS = (
    "OUTPUT_DIR",
    "DATASETS.FOLDER",
    "DISTILL.TEACHER",
    "DISTILL.UNLABELLED",
    "MODEL.WEIGHTS",
    "MODEL.BACKBONE.TRUNK_FILE",
    "MODEL.BACKBONE.DETAIL_TRUNK_FILE",
    "TEST.PARTNER_WEIGHTS",
)


def load_config(
    config_file: str | Path, opts: Sequence[Any] = (), add_keys: AddKeys | None = None
) -> CfgNode:
    """Merge the defaults, a config file with its bases, and overrides. Reads no other file.

    Args:
        config_file: a path, or the name of a packaged config.
        opts: alternating keys and values.
        add_keys: adds the user's keys to the defaults.
    """
    path = _find_config(config_file, Path())
    cfg = _build_defaults(add_keys)
    try:
        file_keys = _merge_file(cfg, path)
    except (OSError, RecursionError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"{path} is not a valid config: {error}") from error
    cfg = migrate_config(cfg)
    override_keys = _merge_overrides(cfg, opts)
    check_values(cfg, file_keys | override_keys, check_all=True)
    return cfg


def parse_config(text: str, opts: Sequence[Any] = (), add_keys: AddKeys | None = None) -> CfgNode:
    """Read a stored config, on this machine's default device.

    Args:
        text: from `dump_config`, of any released format.
        opts, add_keys: as for `load_config`.
    """
    cfg = _build_defaults(add_keys)
    _merge_stored(cfg, yaml.safe_load(text))
    cfg.MODEL.DEVICE = get_default_device()
    check_values(cfg, _merge_overrides(cfg, opts))
    return cfg


def dump_config(cfg: CfgNode) -> str:
    """Serialize to YAML that is valid in another process and on another device."""
    portable = copy_config(cfg, {"FORMAT_VERSION": FORMAT_VERSION})
    if get_default_device() == portable.MODEL.DEVICE:
        del portable.MODEL["DEVICE"]
    for key in DATASET_LISTS:
        portable.DATASETS[key] = tuple(map(get_display_name, portable.DATASETS[key]))
    return portable.dump()


def read_device(config_file: str | Path | None, opts: Sequence[Any]) -> str | None:
    """Return the explicit ``MODEL.DEVICE``, if any, before the user's keys are known.

    Args:
        config_file, opts: as for `load_config`.
    """
    overrides = dict(zip(opts[::2], opts[1::2], strict=False))
    if "MODEL.DEVICE" in overrides:
        return str(_parse_literal(overrides["MODEL.DEVICE"]))
    # An invalid file is reported when it is loaded.
    with suppress(AttributeError, OSError, RecursionError, yaml.YAMLError):
        return _read_file_device(_find_config(config_file, Path())) if config_file else None
    return None


def _read_file_device(path: Path) -> str | None:
    content = yaml.safe_load(read_text(path))
    device = flatten_config(content).get("MODEL.DEVICE")
    for base_path in reversed(_find_bases(content, path)):
        device = device or _read_file_device(base_path)
    return device


def _build_defaults(add_keys: AddKeys | None = None) -> CfgNode:
    cfg = get_cfg()
    add_afa_keys(cfg)
    if add_keys:
        add_keys(cfg)
    return cfg


def _find_config(name: str | Path, base_directory: Path) -> Path:
    packaged = Path(str(resources.files("afa_d2.configs")))
    for directory in (base_directory, packaged):
        if (path := directory / os.path.expanduser(name)).is_file():
            return path
    names = sorted(path.relative_to(packaged).as_posix() for path in packaged.glob("*/*.yaml"))
    raise UserError(
        f"There is no config file '{name}'. Give a path, or one of: {', '.join(names)}."
    )


def _find_bases(content: Mapping[str, Any], path: Path) -> list[Path]:
    bases = content.get("_BASE_", [])
    names = bases if isinstance(bases, list) else [bases]
    return [_find_config(str(name), path.parent) for name in names]


def _merge_file(cfg: CfgNode, path: Path) -> set[str]:
    """Return the keys that this file sets explicitly, without its bases'."""
    text = read_text(path)
    content = yaml.safe_load(text)
    if not isinstance(content, dict):
        raise UserError(f"{path} holds no `KEY: value` lines.")
    if "GLOBAL" in content and "_BASE_" not in content:  # only a stored config has every key
        _merge_stored(cfg, content)
        return set()
    for base_path in _find_bases(content, path):
        _merge_file(cfg, base_path)
    content.pop("_BASE_", None)
    current_values = flatten_config(cfg)
    raw_values = flatten_config(yaml.load(text, yaml.BaseLoader))
    file_values = flatten_config(content)
    for key, value in file_values.items():
        if key not in current_values:
            _check_new_key(key, current_values)
        elif isinstance(current_values[key], str) and value is not None:
            value = raw_values.get(key, value)  # keeps 007 and 1.10 as strings
        set_key(cfg, key, _convert_value(key, value, current_values.get(key)))
    return set(file_values)


def _merge_stored(cfg: CfgNode, content: Mapping[str, Any]) -> None:
    """Unknown keys are kept: they are the user's, or another Detectron2 version's."""
    current_values = flatten_config(cfg)
    stored_values = flatten_config(content)
    version = stored_values.get("FORMAT_VERSION", 1)
    if version > FORMAT_VERSION:
        raise UserError(
            f"This config was written by a later version of afa_d2 (format {version}; supported: "
            f"{FORMAT_VERSION}). Upgrade to read it."
        )
    absent_keys = current_values.keys() - stored_values
    for key, value in stored_values.items():
        if key not in current_values and (matches := get_close_matches(key, absent_keys, 1, 0.93)):
            raise UserError(f"There is no key {key}. Did you mean {matches[0]}?")
        set_key(cfg, key, _convert_value(key, value, current_values.get(key)))
    if "FORMAT_VERSION" not in stored_values:
        cfg.update(migrate_config(cfg, is_stored=True))


def _check_new_key(key: str, known_keys: Mapping[str, Any]) -> None:
    """Accept a key in a new section of the user's, and reject what may be a misspelling."""
    known_paths = {path for known in known_keys for path in _list_prefixes(known)}
    new_path = next((path for path in _list_prefixes(key) if path not in known_paths), key)
    parent, _, name = new_path.rpartition(".")
    suggestions = [x for x in sorted(known_paths) if x.rpartition(".")[2] == name.upper()]
    siblings = {x.rpartition(".")[2]: x for x in known_paths if x.rpartition(".")[0] == parent}
    suggestions += [siblings[match] for match in get_close_matches(name.upper(), siblings, 1, 0.8)]
    default_keys = flatten_config(_build_defaults())
    is_in_builtin_section = bool(parent) and any(x.startswith(f"{parent}.") for x in default_keys)
    is_misspelled = suggestions and (is_in_builtin_section or not parent)
    if is_misspelled or (new_path == key and is_in_builtin_section):
        hint = f" Did you mean {suggestions[0]}?" if suggestions else ""
        raise UserError(
            f"There is no key {new_path}.{hint} Put custom keys in a new section, or declare them "
            "as train_net.py shows."
        )


def _list_prefixes(key: str) -> list[str]:
    """``A.B.C`` → ``A``, ``A.B`` and ``A.B.C``."""
    return list(accumulate(key.split("."), lambda prefix, part: f"{prefix}.{part}"))


def _merge_overrides(cfg: CfgNode, opts: Sequence[Any]) -> set[str]:
    if len(opts) % 2:
        raise UserError(f"Config overrides must be KEY VALUE pairs, got {list(opts)}.")
    current_values = flatten_config(cfg)
    for key, value in zip(opts[::2], opts[1::2], strict=True):
        if key not in current_values:
            matches = get_close_matches(str(key), current_values, 1, 0.8)
            hint = f" Did you mean {matches[0]}?" if matches else ""
            raise UserError(f"There is no key {key}.{hint}")
        if isinstance(current_values[key], str) and isinstance(value, str):
            literal = _parse_literal(value)
            if literal is None or isinstance(literal, str):  # a quoted string
                value = literal
        set_key(cfg, key, _convert_value(key, value, current_values[key]))
    return set(opts[::2])


def _parse_literal(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    with suppress(MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return literal_eval(value)
    return {"true": True, "false": False}.get(value.lower(), value)


def _convert_value(key: str, value: Any, current: Any) -> Any:
    """Convert ``value`` to the type of the key's ``current`` value, if that is lossless."""
    if not isinstance(current, str):
        value = _parse_literal(value)
    if current is None or key == "SOLVER.WEIGHT_DECAY_BIAS":  # which may be None
        return value
    if value is None:
        raise UserError(f"{key} has no value. Give one; '' is the empty string.")
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if isinstance(current, str) and (is_number or isinstance(value, str | os.PathLike)):
        return os.path.expanduser(str(value)) if key in _PATH_KEYS else str(value)
    if isinstance(current, list | tuple):
        if isinstance(value, list | tuple):
            items = value if key.startswith("DATASETS") else map(_parse_literal, value)
            return type(current)(items)
        if is_number or (isinstance(value, str) and value[:1].isalpha()):
            return type(current)([value])
    if type(current) is float and is_number:
        return float(value)
    if type(current) is int and is_number and float(value).is_integer():
        return int(value)
    if type(value) is not type(current):
        raise UserError(
            f"Cannot set {key} to {value!r}: expected a {type(current).__name__} such as "
            f"{current!r}."
        )
    return value
