"""Loading weights into a model: strictly for inference and resuming, partially for fine-tuning."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from detectron2.config import CfgNode
from detectron2.modeling import build_model
from timm.models import adapt_input_conv
from torch import Tensor, nn

from ..config.defaults import IMAGENET_WEIGHTS
from ..data import LabelSpace
from ..data.file_matching import fold_name
from ..data.label_space import build_unnamed_label_space, require_same_classes
from ..layers import Classifier
from ..modeling import TimmBackbone
from ..modeling.backbones.timm_backbone import IMAGENET_INFERENCE_ERROR
from ..modeling.state_dict_validation import describe_state_dict_mismatch
from ..utils.errors import UserError, format_truncated_list
from .format import Checkpoint, read_checkpoint

logger = logging.getLogger(__name__)

_DETECTRON2_CLASSIFIER = "sem_seg_head.predictor"


def read_trained_checkpoint(path: str) -> Checkpoint:
    """`read_checkpoint`, but reject the ImageNet initialization, which cannot predict."""
    if path == IMAGENET_WEIGHTS:
        raise UserError(IMAGENET_INFERENCE_ERROR)
    return read_checkpoint(path)


def load_model(
    cfg: CfgNode, checkpoint: Checkpoint, build: Callable[[CfgNode], Any] = build_model
) -> Any:
    """Build a model in evaluation mode, and load all its weights.

    Args:
        cfg: resolved for ``checkpoint``, or the checkpoint's own config.
        checkpoint: must match the model exactly.
        build: constructs the model.
    """
    model = build(cfg).eval()
    load_weights_strict(model, checkpoint)
    return model


def load_weights_strict(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Load a state dict, raising `UserError` for any missing, unexpected or misshapen tensor.

    Args:
        model: modified in place.
        checkpoint: the source.
    """
    if mismatch := describe_state_dict_mismatch(model, checkpoint.weights):
        raise UserError(
            f"{checkpoint.path} does not fit the model ({mismatch}). Use the config that it was "
            "trained with, which train_net.py saves beside it as config.yaml."
        )
    model.load_state_dict(checkpoint.weights)


def check_classes(checkpoint: Checkpoint, space: LabelSpace) -> None:
    """Raise `UserError` unless the class names agree, in order.

    Args:
        checkpoint: passes if it stores no class names.
        space: the dataset's classes.
    """
    if checkpoint.is_described:
        require_same_classes(checkpoint.label_space.names, space.names, checkpoint.path)


def initialize_weights(model: Any, source: str, space: LabelSpace) -> None:
    """Initialize the model of a new run, and log how.

    Args:
        model: modified in place.
        source: ``MODEL.WEIGHTS``: empty, ``afa://imagenet``, or a checkpoint to fine-tune.
        space: the new run's classes.
    """
    if not source:
        logger.info("Starting a new run from random weights.")
    elif source == IMAGENET_WEIGHTS:
        trunks = [module for module in model.modules() if isinstance(module, TimmBackbone)]
        if not trunks:
            raise UserError(
                f"MODEL.WEIGHTS is {source}, but this backbone has no ImageNet weights. Pass "
                "MODEL.WEIGHTS ''."
            )
        for trunk in trunks:
            trunk.load_imagenet_weights()
            logger.info("Starting a new run from the pretrained weights of %s.", trunk.name)
    else:
        _load_for_fine_tuning(model, read_checkpoint(source), space.names)


def _load_for_fine_tuning(model: Any, checkpoint: Checkpoint, names: Sequence[str]) -> None:
    """A class keeps its row in each classifier if the checkpoint has a class of the same name."""
    old_names = checkpoint.label_space.names if checkpoint.is_described else ()
    has_same_classes = old_names in ((), tuple(names), build_unnamed_label_space(len(names)).names)
    old_row_by_name = {fold_name(name): row for row, name in enumerate(old_names)}
    new_rows = [row for row, name in enumerate(names) if fold_name(name) in old_row_by_name]
    old_rows = [old_row_by_name[fold_name(names[row])] for row in new_rows]
    weights = dict(checkpoint.weights)
    model_state = model.state_dict()
    replaced_modules = []
    for module_name, module in model.named_modules():
        if not (isinstance(module, Classifier) or module_name == _DETECTRON2_CLASSIFIER):
            continue
        if has_same_classes and len(weights.get(f"{module_name}.weight", ())) == len(names):
            continue
        for key in (f"{module_name}.weight", f"{module_name}.bias"):
            old_tensor = weights.get(key)
            weights[key] = model_state[key].cpu().clone()
            if old_tensor is not None and old_tensor.shape[1:] == model_state[key].shape[1:]:
                weights[key][new_rows] = old_tensor[old_rows].float()
        replaced_modules.append(module_name)
    _adapt_first_layer(weights, model_state, band_count=len(model.pixel_mean))
    load_weights_strict(model, Checkpoint(checkpoint.path, {"model": weights}))
    logger.info("Fine-tuning from %s, at iteration 0 with a new optimizer.", checkpoint.path)
    if replaced_modules:
        logger.info(
            "Replaced the classifiers for the new classes: %s. Kept, by name: %s.",
            ", ".join(replaced_modules),
            format_truncated_list(names[row] for row in new_rows) or "none",
        )


def _adapt_first_layer(
    weights: dict[str, Tensor], model_state: dict[str, Tensor], band_count: int
) -> None:
    """Convert the first convolution in ``weights`` from RGB to ``band_count`` input channels."""
    key = next((k for k, x in model_state.items() if x.ndim == 4 and x.shape[1] == band_count), "")
    if band_count != 3 and key in weights and weights[key].shape[1:2] == (3,):
        weights[key] = adapt_input_conv(band_count, weights[key])
        logger.info("Adapted %s from 3 channels to %d bands.", key, band_count)
