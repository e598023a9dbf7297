"""From a checkpoint to a predictor."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..checkpoint.loading import load_model, read_trained_checkpoint
from ..config.nodes import list_dataset_names
from ..data.catalog import infer_label_space
from ..engine.config_loading import get_config
from ..engine.config_resolution import Purpose, resolve_config
from ..engine.detectron2_setup import initialize_detectron2
from ..inference.predictor import Predictor


def load_checkpoint(weights: str, opts: Sequence[Any], config_file: Path | None) -> Predictor:
    """The PyTorch branch of `afa_d2.load`.

    Args:
        weights, opts, config_file: as for `afa_d2.load`.
    """
    initialize_detectron2()
    checkpoint = read_trained_checkpoint(weights)
    if config_file is None:
        cfg = checkpoint.config(["MODEL.COMPILE", False, *opts])  # the stored value is training's
    else:
        cfg = get_config(config_file, [*opts, "MODEL.WEIGHTS", checkpoint.path])
    cfg = resolve_config(cfg, Purpose.PREDICTION, checkpoint, explicit_keys=opts[::2])
    if checkpoint.is_described:
        label_space = checkpoint.label_space
    else:
        label_space = infer_label_space(cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES, list_dataset_names(cfg))
    return Predictor(cfg, load_model(cfg, checkpoint), label_space)
