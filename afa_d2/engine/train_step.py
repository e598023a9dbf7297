"""One training iteration, over any number of ranks and accumulation steps."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..data.build import Batch
from ..layers.sync_batch_norm import get_world_size
from ..modeling import TimmBackbone
from ..modeling.precision import select_compute_dtype
from ..solver.muon import Muon
from ..utils.errors import UserError


class TrainStep:
    """A model in training mode, with its optimizer.

    Attributes:
        iteration: the number of completed iterations.
        dtype: of autocast.
    """

    def __init__(self, cfg: CfgNode, model: Any, optimizer: torch.optim.Optimizer) -> None:
        self.model = model.train()
        self.optimizer = optimizer
        self.iteration = 0
        self.seed = max(cfg.SEED, 0)
        self.device = next(model.parameters()).device
        precision = cfg.MODEL.PRECISION if cfg.SOLVER.AMP.ENABLED else "float32"
        self.dtype = select_compute_dtype(precision, self.device)
        if isinstance(optimizer, Muon) and self.dtype == torch.bfloat16:
            optimizer.dtype = self.dtype
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        self.parallel = model
        if get_world_size() > 1:
            # timm keeps the stages after a trunk's last output, and checkpoints store them.
            trunk = next((x for x in model.modules() if isinstance(x, TimmBackbone)), None)
            self.parallel = DistributedDataParallel(
                model,
                broadcast_buffers=False,
                find_unused_parameters=trunk is not None and trunk.has_unused_parameters(),
            )

    def step(
        self, micro_batches: Sequence[Batch], should_stop: Callable[[], bool] = bool
    ) -> tuple[dict[str, float], bool]:
        """Run one iteration. The host synchronizes with a GPU once, at the end.

        Args:
            micro_batches: this rank's, one for each accumulation step.
            should_stop: its result is all-reduced with the losses, which saves a collective.

        Returns:
            The mean of each loss term over all ranks, and whether any rank should stop.
        """
        # Seeding dropout by the iteration leaves no generator state for a checkpoint to store.
        world_size = get_world_size()
        rank = torch.distributed.get_rank() if world_size > 1 else 0
        seeds = np.random.SeedSequence([self.seed, self.iteration, rank])
        torch.manual_seed(seeds.generate_state(1)[0])

        self.optimizer.zero_grad()
        loss_names, loss_values = self._accumulate_gradients(micro_batches)
        self.scaler.unscale_(self.optimizer)  # before any gradient clipping
        self.scaler.step(self.optimizer)
        self.scaler.update()

        reduced = torch.cat([loss_values / world_size, loss_values.new_full((1,), should_stop())])
        if world_size > 1:
            torch.distributed.all_reduce(reduced)
        *means, stop_count = reduced.tolist()
        losses = dict(zip(loss_names, means, strict=True))
        if diverged := [f"{name} is {x}" for name, x in losses.items() if not math.isfinite(x)]:
            raise UserError(
                f"Training diverged at iteration {self.iteration}: {', '.join(diverged)}. These "
                "weights were not saved. Lower SOLVER.BASE_LR, or pass MODEL.PRECISION float32, "
                "and continue with --resume."
            )
        self.iteration += 1
        return {"total_loss": sum(means), **losses}, bool(stop_count)

    def state_dict(self) -> dict[str, Any]:
        return {
            "updates": self.iteration,
            "optimizer": self.optimizer.state_dict(),
            "grad_scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """The optimizer keeps its hyperparameters, which follow the config."""
        self.iteration = state_dict["updates"]
        current, stored = self.optimizer.state_dict(), state_dict["optimizer"]
        current_sizes = [len(group["params"]) for group in current["param_groups"]]
        stored_sizes = [len(group["params"]) for group in stored["param_groups"]]
        if current_sizes != stored_sizes:
            raise UserError(
                f"The run had other trainable parameters: groups of {stored_sizes} tensors, not "
                f"{current_sizes}. Resume with its config.yaml."
            )
        self.optimizer.load_state_dict(current | {"state": current["state"] | stored["state"]})
        if state_dict["grad_scaler"]:  # empty unless the run was in float16
            self.scaler.load_state_dict(state_dict["grad_scaler"])

    def _accumulate_gradients(self, micro_batches: Sequence[Batch]) -> tuple[list[str], Tensor]:
        """Return the names of the T loss terms, and their (T,) means over the micro-batches."""
        is_mixed = self.dtype != torch.float32
        terms = []
        for batch in micro_batches:
            defers_all_reduce = batch is not micro_batches[-1] and self.parallel is not self.model
            with self.parallel.no_sync() if defers_all_reduce else nullcontext():
                with torch.autocast(self.device.type, self.dtype if is_mixed else None, is_mixed):
                    losses = self.parallel(batch)
                terms.append(torch.stack(list(losses.values())) / len(micro_batches))
                self.scaler.scale(terms[-1].sum()).backward()
        return list(losses), torch.stack(terms).detach().sum(0)
