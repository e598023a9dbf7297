"""Migration of configs from earlier formats to `FORMAT_VERSION`."""

from detectron2.config import CfgNode, get_cfg

from .defaults import FORMAT_VERSION, META_ARCHITECTURE
from .nodes import copy_config, flatten_config, set_key
from .validation import find_unused_keys

# Detectron2 keys that format 1 stored but did not read, with the values that match its behavior.
_FORMAT_1_VALUES = {
    "INPUT.MIN_SIZE_TRAIN": (0,),
    "INPUT.MAX_SIZE_TRAIN": 100_000,
    "MODEL.BACKBONE.FREEZE_AT": 0,
    "MODEL.SEM_SEG_HEAD.LOSS_WEIGHT": 1.0,
    "MODEL.SEM_SEG_HEAD.NORM": "SyncBN",
    "TEST.PRECISE_BN.ENABLED": False,
}


def migrate_config(cfg: CfgNode, is_stored: bool = False) -> CfgNode:
    """Return a mutable copy in the current format.

    Args:
        cfg: one that states no ``FORMAT_VERSION`` has format 1.
        is_stored: ``cfg`` was saved by a run, so it migrates to exactly that run's behavior. In a
            hand-written config, only keys left at Detectron2's defaults change.
    """
    cfg = copy_config(cfg)
    if cfg.FORMAT_VERSION > 1 or cfg.MODEL.META_ARCHITECTURE != META_ARCHITECTURE:
        return cfg
    values = flatten_config(cfg)
    defaults = flatten_config(get_cfg())
    if is_stored:
        changes = {key: defaults[key] for key in find_unused_keys(cfg)}
        changes |= _FORMAT_1_VALUES | {"INPUT.FIT": "stretch"}
        if cfg.SOLVER.WARMUP_METHOD != "linear":
            changes["SOLVER.WARMUP_METHOD"] = "constant"
    else:
        changes = {key: x for key, x in _FORMAT_1_VALUES.items() if values[key] == defaults[key]}
    for key, value in changes.items():
        set_key(cfg, key, value)
    cfg.FORMAT_VERSION = FORMAT_VERSION
    return cfg
