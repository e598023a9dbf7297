"""`get_config` and `add_afa_config`: configs that users may still edit."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog

from ..checkpoint.format import Checkpoint, read_checkpoint
from ..checkpoint.serialization import resolve_weights_path
from ..config.defaults import IMAGENET_WEIGHTS, add_afa_keys
from ..config.io import AddKeys, load_config
from ..config.nodes import copy_config, flatten_config, list_dataset_names
from ..data import Record, load_records
from ..data.catalog import register_dataset
from ..data.formats.registration import bind_dataset_names, invalidate_dataset_cache
from ..utils.dataset_names import get_display_name
from .config_resolution import Purpose, has_folder_name, resolve_config, uses_dataset_directory
from .detectron2_setup import initialize_detectron2

# The keys that a checkpoint's weights depend on, apart from the classes and the preprocessing.
_ARCHITECTURE_KEYS = (
    *("INPUT.FORMAT", "MODEL.META_ARCHITECTURE", "MODEL.ACTIVATION"),
    *(
        f"MODEL.BACKBONE.{key}"
        for key in ("NAME", "TRUNK", "DETAIL_TRUNK", "WINDOW", "WIDTH", "NORM")
    ),
    *(f"MODEL.NECK.{key}" for key in ("NAME", "WIDTHS", "STAGES", "NORM", "NODE")),
    *(f"MODEL.NECK.{key}" for key in ("MULTIPLE_FUSION", "ATTENTION_WIDTH", "CHANNEL_NORM")),
    *(f"MODEL.SEM_SEG_HEAD.{key}" for key in ("NAME", "CONVS_DIM", "KERNEL_SIZE", "LOGIT_SCALE")),
    *(f"MODEL.SEM_SEG_HEAD.{key}" for key in ("AUX_CONVS_DIM", "COMMON_STRIDE", "NORM")),
    *(f"MODEL.SCALE_FUSION.{key}" for key in ("NAME", "WIDTH", "TRAIN_SCALES")),
    # These decide which auxiliary heads exist, and whether all parts of the head get a gradient.
    *(f"MODEL.LOSS.{key}" for key in ("LEVEL", "LEVEL_FACTORS", "COARSE")),
)
# The keys with which auto-configuration sets the scale that the weights were trained at.
RESOLUTION_KEYS = (
    *("INPUT.MIN_SIZE_TRAIN", "INPUT.MAX_SIZE_TRAIN", "INPUT.MIN_SIZE_TEST", "INPUT.MAX_SIZE_TEST"),
    *("INPUT.SCALE_RANGE", "TEST.SCALES"),
)


def add_afa_config(cfg: CfgNode) -> None:
    """Add this project's keys to a Detectron2 config, and register its models and datasets."""
    initialize_detectron2()
    add_afa_keys(cfg)


def get_config(
    config_file: str | Path, opts: Sequence[Any] = (), add_keys: AddKeys | None = None
) -> CfgNode:
    """Load a config, with the classes of its data and the architecture of its weights.

    Args:
        config_file: a path, or the name of a packaged config such as ``camvid/afa_dla34.yaml``.
        opts: alternating keys and values, which override the file's.
        add_keys: adds the user's keys to the defaults, as `add_afa_config` adds this project's.
    """
    initialize_detectron2()
    return build_editable_config(load_config(config_file, opts, add_keys), opts[::2])


def build_editable_config(cfg: CfgNode, explicit_keys: Collection[str]) -> CfgNode:
    """The part of `get_config` after the files are merged.

    Args:
        cfg: is not modified.
        explicit_keys: keys that the weights do not override.
    """
    cfg = copy_config(cfg, {"MODEL.WEIGHTS": resolve_weights_path(cfg.MODEL.WEIGHTS)})
    checkpoint = read_described_checkpoint(cfg)
    if checkpoint and cfg.MODEL.ARCHITECTURE_FROM_WEIGHTS:
        cfg = copy_config(cfg, _get_architecture(checkpoint, explicit_keys))
    if cfg.DATASETS.FOLDER:
        invalidate_dataset_cache(cfg.DATASETS.FOLDER)
        if not has_folder_name(list_dataset_names(cfg)):
            cfg.DATASETS.update(TRAIN=("afa_folder_train",), TEST=("afa_folder_val",), EXTRA=())
            cfg.TEST.SEGFIX = False
            cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES = 0

    resolved = resolve_config(cfg, Purpose.PREDICTION, checkpoint)
    resolved.INPUT.RANGES = cfg.INPUT.RANGES  # a new run takes them from its data instead
    if checkpoint is None:
        resolved.INPUT.FIT = cfg.INPUT.FIT  # the weights may still be set
    class_count = resolved.MODEL.SEM_SEG_HEAD.NUM_CLASSES
    if checkpoint and resolved.DATASETS.TEST and len(checkpoint.label_space) == class_count:
        is_registered = uses_dataset_directory(cfg, checkpoint) or not has_folder_name(
            list_dataset_names(cfg)
        )
        name = _register_class_names(resolved, checkpoint, is_registered)
        resolved.DATASETS.TEST = (name, *resolved.DATASETS.TEST[1:])
    return resolved


def read_described_checkpoint(cfg: CfgNode) -> Checkpoint | None:
    """Read ``MODEL.WEIGHTS`` if it stores a config. It is downloaded only for its architecture."""
    weights = resolve_weights_path(cfg.MODEL.WEIGHTS)
    is_needed = cfg.MODEL.ARCHITECTURE_FROM_WEIGHTS and weights not in ("", IMAGENET_WEIGHTS)
    is_local = os.path.isfile(weights) and weights.endswith(".pth")
    if not (is_needed or is_local):
        return None
    checkpoint = read_checkpoint(weights)
    return checkpoint if checkpoint.is_described else None


def _get_architecture(checkpoint: Checkpoint, explicit_keys: Collection[str]) -> dict[str, Any]:
    keys = _ARCHITECTURE_KEYS + (RESOLUTION_KEYS if checkpoint.content.get("plan") else ())
    values = flatten_config(checkpoint.config())
    return {key: values[key] for key in keys if key not in explicit_keys}


def _register_class_names(cfg: CfgNode, checkpoint: Checkpoint, is_registered: bool) -> str:
    """Return a name for ``DATASETS.TEST[0]`` whose metadata has the checkpoint's class names.

    `DefaultPredictor` and Detectron2's demo take their class names from that dataset.
    """
    name = cfg.DATASETS.TEST[0]
    directory = cfg.DATASETS.FOLDER
    expected_names = list(checkpoint.label_space.names)
    actual_names = MetadataCatalog.get(name).get("stuff_classes") if is_registered else None
    if not name.startswith("afa_"):
        if actual_names is None:
            MetadataCatalog.get(name).set(stuff_classes=expected_names)
        return name
    if actual_names == expected_names:
        return name

    def load_test_records() -> list[Record]:
        return load_records(bind_dataset_names([name], directory)[0])

    alias = f"{get_display_name(name)}@{checkpoint.path}"
    register_dataset(alias, load_test_records, checkpoint.label_space)
    return alias
