"""What a resumed run has to share with its checkpoint."""

import logging
from collections.abc import Mapping

from detectron2.config import CfgNode

from ..checkpoint.format import Checkpoint
from ..config.nodes import copy_config, flatten_config
from ..utils.errors import UserError
from .config_resolution import Purpose, read_initial_checkpoint, resolve_config

logger = logging.getLogger(__name__)

# The weights, the optimizer state and the position in the data are valid only for their values.
_FIXED_KEYS = (
    *("SOLVER.IMS_PER_BATCH", "SOLVER.OPTIMIZER", "SOLVER.MOMENTUM", "SOLVER.NESTEROV"),
    *("SOLVER.WEIGHT_DECAY", "SOLVER.WEIGHT_DECAY_NORM", "SOLVER.WEIGHT_DECAY_BIAS"),
    *("SOLVER.BIAS_LR_FACTOR", "SOLVER.BACKBONE_LR_FACTOR", "MODEL.BACKBONE.FREEZE_AT"),
    *("INPUT.FIT", "INPUT.FORMAT", "INPUT.RANGES", "MODEL.PIXEL_MEAN", "MODEL.PIXEL_STD"),
    "MODEL.SEM_SEG_HEAD.LOGIT_SCALE",
    *("SOLVER.LAYER_DECAY", "SOLVER.DETAIL_LR_FACTOR", "MODEL.BACKBONE.FROZEN_BLOCKS"),
)


def resolve_resumed_config(settings: CfgNode, checkpoint: Checkpoint) -> CfgNode:
    """Resolve a run's settings for its own checkpoint instead of ``MODEL.WEIGHTS``.

    Args:
        settings: from `get_config`, which takes ``INPUT.FIT`` from ``MODEL.WEIGHTS``. A run that
            version 0.2.0 fine-tuned from stretched weights has padded instead.
        checkpoint: the run's latest.
    """
    initial = read_initial_checkpoint(settings)
    if initial and initial.is_described and initial.config().INPUT.FIT == settings.INPUT.FIT:
        settings = copy_config(settings, {"INPUT.FIT": "auto"})
    return resolve_config(settings, Purpose.EVALUATION, checkpoint, explicit_keys=())


def check_resumable(cfg: CfgNode, checkpoint: Checkpoint) -> None:
    """Raise `UserError` unless training can continue from the checkpoint.

    Args:
        cfg: resolved for ``checkpoint``.
        checkpoint: with training state.
    """
    values = flatten_config(cfg)
    stored_values = flatten_config(checkpoint.config())
    for key in _FIXED_KEYS:
        if values[key] != stored_values[key]:
            raise UserError(
                f"{checkpoint.path} was trained with {key} {stored_values[key]}, not "
                f"{values[key]}. Resume with that, or fine-tune: MODEL.WEIGHTS and a new "
                "OUTPUT_DIR."
            )
    if (iteration := checkpoint.content["updates"]) > cfg.SOLVER.MAX_ITER:
        raise UserError(
            f"{checkpoint.path} has completed {iteration} iterations, more than SOLVER.MAX_ITER "
            f"{cfg.SOLVER.MAX_ITER}. Raise that, or start a new run in another OUTPUT_DIR."
        )


def has_same_schedule(cfg: CfgNode, checkpoint: Checkpoint) -> bool:
    stored = checkpoint.config().SOLVER
    return all(cfg.SOLVER[key] == stored[key] for key in ("MAX_ITER", "MAX_ITER_ESTIMATES"))


def warn_if_data_changed(checkpoint: Checkpoint, digests: Mapping[str, tuple[int, str]]) -> None:
    """Log a warning for each dataset that differs from the checkpoint's record of it.

    Args:
        checkpoint: one of format 1 has no such record.
        digests: each dataset's image count and content digest, by name.
    """
    stored_digests = checkpoint.content.get("data", digests)
    for name in sorted({*stored_digests, *digests}):
        if stored_digests.get(name) != digests.get(name):
            logger.warning(
                "The data has changed since %s was saved: %s had %d images then, and has %d, with "
                "other pixels or labels. The run continues with the present data.",
                checkpoint.path,
                name,
                stored_digests.get(name, [0])[0],
                digests.get(name, [0])[0],
            )
