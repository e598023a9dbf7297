"""Strict state dict loading: a model must not predict with random or mismatched weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..utils.errors import UserError, format_truncated_list
from .backbones.timm_backbone import IMAGENET_INFERENCE_ERROR, IMAGENET_MARKER_KEY

_REMEDY = (
    "Use the config that the weights were trained with, or `afa-d2 predict`, which reads it from "
    "the checkpoint. The authors' .ckpt files need `afa-d2 convert` first."
)
# These keys exist only when training with a teacher, and inference does not use them.
_OPTIONAL_PREFIX = "feature_head."


def describe_state_dict_mismatch(model: nn.Module, state: Mapping[str, Tensor]) -> str:
    """Return a description of how ``state`` differs from the model's, or "" if it matches.

    Args:
        model: defines the expected keys, shapes and activation.
        state: the state dict to load.
    """
    expected = _drop_optional_keys(model.state_dict())
    actual = _drop_optional_keys(state)
    missing_keys = [
        key for key in expected if key not in actual or actual[key].shape != expected[key].shape
    ]
    unexpected_keys = [key for key in actual if key not in expected]
    mismatches = []
    if missing_keys:
        mismatches.append(f"missing or of another shape: {format_truncated_list(missing_keys, 3)}")
    if unexpected_keys:
        mismatches.append(f"not in the model: {format_truncated_list(unexpected_keys, 3)}")
    if "negative_slope" in actual and "negative_slope" in expected:
        is_leaky = bool(actual["negative_slope"])
        if is_leaky != bool(expected["negative_slope"]):
            activation = "leaky_relu" if is_leaky else "relu"
            mismatches.append(f"trained with MODEL.ACTIVATION {activation}")
    return "; ".join(mismatches)


def _drop_optional_keys(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: value for key, value in state.items() if not key.startswith(_OPTIONAL_PREFIX)}


class StrictLoadingModule(nn.Module):
    """Raises on a state dict mismatch, which Detectron2's checkpointer would only log.

    In evaluation mode, loading a mismatched state dict is an error. In training mode it is allowed,
    for fine-tuning, but the model must then be trained before it predicts.
    """

    negative_slope: Tensor

    def __init__(self, negative_slope: float) -> None:
        super().__init__()
        # Saved with the weights because both activations have the same keys and shapes.
        self.register_buffer("negative_slope", torch.tensor(negative_slope))
        self._weights_error = (
            "The model has random weights. Set MODEL.WEIGHTS to a trained checkpoint, such as "
            "model_final.pth or afa://cityscapes/afa_dla102x."
        )
        self.register_load_state_dict_pre_hook(StrictLoadingModule._validate_state_dict)

    def mark_trained(self) -> None:
        """Accept the current weights for inference."""
        self._weights_error = ""

    def require_weights(self) -> None:
        """Raise a `UserError` unless the model was trained or has loaded matching weights."""
        if self._weights_error:
            raise UserError(self._weights_error)

    def _validate_state_dict(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        actual = {
            key.removeprefix(prefix): value
            for key, value in state.items()
            if key.startswith(prefix)
        }
        mismatch = describe_state_dict_mismatch(self, actual)
        if any(key.endswith(IMAGENET_MARKER_KEY) for key in actual):
            self._weights_error = IMAGENET_INFERENCE_ERROR
        elif mismatch:
            self._weights_error = f"The weights do not fit the model ({mismatch}). {_REMEDY}"
        else:
            self._weights_error = ""
        if not self.training:
            self.require_weights()

        if "negative_slope" in actual:  # the config's value applies, also when fine-tuning
            state[f"{prefix}negative_slope"] = self.negative_slope
        # Add or remove the optional keys, so that strict loading accepts `state`.
        expected = self.state_dict()
        for key in actual.keys() ^ expected.keys():
            if not key.startswith(_OPTIONAL_PREFIX):
                continue
            if key in expected:
                state[prefix + key] = expected[key]
            else:
                del state[prefix + key]
