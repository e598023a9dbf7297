"""Looking up config values that name one of several options."""

from collections.abc import Mapping
from typing import TypeVar

from detectron2.config import CfgNode

from ..utils.errors import UserError

Option = TypeVar("Option")


def select_option(key: str, name: str, options: Mapping[str, Option]) -> Option:
    """Return ``options[name]``, or raise a `UserError` that lists the valid names.

    Args:
        key: the config key that holds ``name``, for the error message.
        name: the key's value.
        options: the valid values, and what each selects.
    """
    if name not in options:
        raise UserError(f"{key} is {name!r}; set it to one of {', '.join(options)}.")
    return options[name]


def get_negative_slope(cfg: CfgNode) -> float:
    """Return the negative slope of the activations outside a timm trunk."""
    slopes = {"relu": 0.0, "leaky_relu": 0.01}
    return select_option("MODEL.ACTIVATION", cfg.MODEL.ACTIVATION, slopes)
