"""Attentive Feature Aggregation for Detectron2.

Attributes are imported on first use, so `afa_d2.layers` and `afa_d2.losses` need only PyTorch, and
exported models need neither PyTorch nor Detectron2.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .utils.dependencies import require_detectron2
from .utils.errors import UserError

if TYPE_CHECKING:
    from .api.export import export
    from .api.inference import evaluate, load
    from .api.training import distill, train
    from .engine.config_loading import add_afa_config, get_config
    from .engine.trainer import Trainer
    from .inference.predictor import Predictor
    from .inference.results import Result

__version__ = "0.2.0"
__all__ = [
    "Predictor",
    "Result",
    "Trainer",
    "UserError",
    "add_afa_config",
    "distill",
    "evaluate",
    "export",
    "get_config",
    "load",
    "train",
]

_MODULE_BY_NAME = {
    "Predictor": "inference.predictor",
    "Result": "inference.results",
    "Trainer": "engine.trainer",
    "add_afa_config": "engine.config_loading",
    "distill": "api.training",
    "evaluate": "api.inference",
    "export": "api.export",
    "get_config": "engine.config_loading",
    "load": "api.inference",
    "train": "api.training",
}
_SUBPACKAGES = ("data", "evaluation", "layers", "losses", "modeling")
_NEED_DETECTRON2 = (
    "Trainer",
    "add_afa_config",
    "distill",
    "export",
    "get_config",
    "modeling",
    "train",
)


def __getattr__(name: str) -> Any:
    if name in _NEED_DETECTRON2:
        require_detectron2()
    if name in _SUBPACKAGES:
        return import_module(f".{name}", __name__)
    if name in _MODULE_BY_NAME:
        return getattr(import_module(f".{_MODULE_BY_NAME[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *_MODULE_BY_NAME]
