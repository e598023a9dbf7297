"""The base class of the hooks that run last."""

from detectron2.engine import HookBase

from ..state import TrainingState


class LateHook(HookBase):
    """Runs after all other hooks, so that it saves, scores or logs what those have done."""

    def __init__(self, state: TrainingState) -> None:
        self.state = state
