"""The one step from a plain network to a fast one: `accelerate`."""

from .activation_checkpointing import saving_memory
from .module_view import accelerate

__all__ = ["accelerate", "saving_memory"]
