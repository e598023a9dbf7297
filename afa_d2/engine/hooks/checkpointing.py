"""Finalizing and saving the weights."""

import logging
import signal
from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
from fvcore.nn.precise_bn import get_bn_modules

from ...utils.constants import FINAL_CHECKPOINT
from ...utils.distributed import run_on_main_process
from ..run_directory import format_checkpoint_name
from ..signals import exit_with_signal
from ..state import TrainingState
from .base import LateHook

logger = logging.getLogger(__name__)


class PreciseBN(LateHook):
    """``TEST.PRECISE_BN``: recomputes the batch statistics for the final weights.

    Detectron2's hook rejects a norm layer that is called at two scales.
    """

    @torch.no_grad()
    def after_step(self) -> None:
        state = self.state
        settings = state.cfg.TEST.PRECISE_BN
        if not (settings.ENABLED and state.is_complete):
            return
        momenta = {norm: norm.momentum for norm in get_bn_modules(state.model)}
        for batch_count, micro_batches in enumerate(islice(state.batches, settings.NUM_ITER), 1):
            for norm in momenta:
                norm.momentum = 1 / batch_count
            with torch.compiler.set_stance("force_eager"):  # or each momentum would be compiled
                state.model(micro_batches[0])
        for norm, momentum in momenta.items():
            norm.momentum = momentum


class CheckpointHook(LateHook):
    """Saves periodically, before each validation, and before stopping for a signal."""

    def __init__(self, state: TrainingState, get_state_dict: Callable[[], dict[str, Any]]) -> None:
        """
        Args:
            state: the run's.
            get_state_dict: returns what resuming needs beside the weights.
        """
        super().__init__(state)
        self._get_state_dict = get_state_dict
        self._saved_cfg = state.cfg

    def before_train(self) -> None:
        # SOLVER.MAX_ITER may have been lowered to the checkpoint's iteration.
        if self.state.is_complete and not self.state.resumed_path.endswith(FINAL_CHECKPOINT):
            run_on_main_process(self._save_checkpoint)

    def after_step(self) -> None:
        state = self.state
        is_due = state.is_validation_due or state.is_due(state.cfg.SOLVER.CHECKPOINT_PERIOD)
        if is_due or state.is_stopping:
            run_on_main_process(self._save_checkpoint)
        if state.is_stopping:
            stop_signal = signal.Signals(state.stop_request.signal_number or signal.SIGTERM)
            logger.info("Stopped by %s. Continue with --resume.", stop_signal.name)
            exit_with_signal(stop_signal)

    def _save_checkpoint(self) -> None:
        state = self.state
        name = FINAL_CHECKPOINT if state.is_complete else format_checkpoint_name(state.iteration)
        state.save_checkpoint(name, **self._get_state_dict())
        state.directory.record_checkpoint(name, state.cfg.SOLVER.CHECKPOINTS_KEPT)
        if state.cfg is not self._saved_cfg:
            state.save_settings()
            self._saved_cfg = state.cfg
        logger.info("Saved %s.", state.directory.directory / name)
