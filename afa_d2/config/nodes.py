"""Access to config nodes by dotted keys."""

from collections.abc import Mapping
from typing import Any

from detectron2.config import CfgNode

# The keys of DATASETS that list dataset names.
DATASET_LISTS = ("TRAIN", "EXTRA", "TEST")


def flatten_config(node: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return each leaf value under its dotted key.

    Args:
        node: a config, or nested dicts.
        prefix: prepended to each key.
    """
    values: dict[str, Any] = {}
    for key, value in node.items():
        if isinstance(value, Mapping):
            values |= flatten_config(value, f"{prefix}{key}.")
        else:
            values[f"{prefix}{key}"] = value
    return values


def set_key(cfg: CfgNode, key: str, value: Any) -> None:
    """Set a value without type conversion.

    Args:
        cfg: modified in place.
        key: dotted. Missing sections are created.
        value: the new value.
    """
    *sections, leaf = key.split(".")
    for section in sections:
        cfg = cfg.setdefault(section, CfgNode())
    cfg[leaf] = value


def copy_config(cfg: CfgNode, overrides: Mapping[str, Any] | None = None) -> CfgNode:
    """Return a mutable copy.

    Args:
        cfg: may be frozen.
        overrides: values by dotted key, set in the copy.
    """
    cfg = cfg.clone()
    cfg.defrost()
    for key, value in (overrides or {}).items():
        set_key(cfg, key, value)
    return cfg


def list_dataset_names(cfg: CfgNode) -> tuple[str, ...]:
    return tuple(name for key in DATASET_LISTS for name in cfg.DATASETS[key])
