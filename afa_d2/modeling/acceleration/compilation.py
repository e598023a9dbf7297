"""``MODEL.COMPILE``: `torch.compile` for the network's parts, where the machine can compile."""

import logging
import time
from functools import cache

import torch

from ..network import Segmentor

logger = logging.getLogger(__name__)

# About what compiling takes: a prediction job that ends sooner would not get that back.
_SECONDS_BEFORE_COMPILING = 60


class Compiler:
    """Compiles a network when it first trains, or when it has been predicting for a while."""

    def __init__(self) -> None:
        self.predicting_since: float | None = None

    def consider(self, network: Segmentor, device: torch.device) -> None:
        if torch.compiler.is_compiling() or network.neck._compiled_call_impl:
            return
        now = time.monotonic()
        self.predicting_since = self.predicting_since or now
        if network.training or now - self.predicting_since > _SECONDS_BEFORE_COMPILING:
            compile_parts(network, device)


def compile_parts(network: Segmentor, device: torch.device) -> None:
    """Each part apart, so that all scales share its code. PyTorch caches that on disk."""
    if _can_compile(device.type):
        for part in (network.backbone, network.neck, network.sem_seg_head, network.scale_fusion):
            if part is not None:
                part.compile()


@cache
def _can_compile(device: str) -> bool:
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:  # a missing C++ compiler or Triton, in many forms
        logger.warning("This machine cannot compile, so the model runs as it is: %s", error)
        return False
    return True
