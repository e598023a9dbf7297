"""Learning rate schedules, as functions of the iteration."""

import math
import warnings
from typing import Any

import torch
from detectron2.config import CfgNode
from torch.optim.lr_scheduler import LambdaLR

from ..utils.errors import UserError


def build_lr_scheduler(cfg: CfgNode, optimizer: torch.optim.Optimizer) -> LambdaLR:
    """Build a scheduler that scales every parameter group by `compute_learning_rate`.

    Args:
        cfg: its ``SOLVER`` keys define the schedule.
        optimizer: with each group at its base learning rate.
    """
    base_lr = cfg.SOLVER.BASE_LR or 1
    return LambdaLR(optimizer, lambda iteration: compute_learning_rate(cfg, iteration) / base_lr)


def advance_scheduler(scheduler: Any, iteration: int) -> None:
    """Bring a new scheduler to the state that it has before ``iteration``.

    Args:
        scheduler: any that is stepped once per iteration.
        iteration: counted from 0.
    """
    step_count = iteration
    if type(scheduler) is LambdaLR and iteration:  # which has no other state
        scheduler.last_epoch = iteration - 1
        step_count = 1
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler")
        for _ in range(step_count):
            scheduler.step()


def compute_learning_rate(cfg: CfgNode, iteration: int) -> float:
    """Return the learning rate of a parameter group with no multiplier.

    Args:
        cfg: its ``SOLVER`` keys define the schedule.
        iteration: counted from 0.
    """
    solver = cfg.SOLVER
    position, length = compute_schedule_position(cfg, iteration)
    lr_range = solver.BASE_LR - solver.BASE_LR_END
    if solver.LR_SCHEDULER_NAME == "WarmupPolyLR":
        # The authors take the value for the end of each epoch, so their last one is BASE_LR_END.
        stairs = solver.POLY_LR_STAIRS
        progress = (position * stairs // length + 1) / stairs if stairs else position / length
        lr = solver.BASE_LR_END + lr_range * max(1 - progress, 0) ** solver.POLY_LR_POWER
    elif solver.LR_SCHEDULER_NAME == "WarmupCosineLR":
        lr = solver.BASE_LR_END + lr_range * (1 + math.cos(math.pi * position / length)) / 2
    elif solver.LR_SCHEDULER_NAME == "WarmupMultiStepLR":
        lr = solver.BASE_LR * solver.GAMMA ** sum(iteration >= step for step in solver.STEPS)
    else:
        raise UserError(
            f"SOLVER.LR_SCHEDULER_NAME is {solver.LR_SCHEDULER_NAME!r}; set it to WarmupPolyLR, "
            "WarmupCosineLR or WarmupMultiStepLR."
        )
    estimates = _get_estimates(cfg)
    warmup_iteration = max(iteration - estimates[0][0], 0) if estimates else iteration
    if warmup_iteration >= solver.WARMUP_ITERS:
        return lr
    fraction = warmup_iteration / solver.WARMUP_ITERS if solver.WARMUP_METHOD == "linear" else 0
    return lr * (solver.WARMUP_FACTOR + (1 - solver.WARMUP_FACTOR) * fraction)


def compute_schedule_position(cfg: CfgNode, iteration: int) -> tuple[float, int]:
    """Return the completed fraction of the schedule, as a numerator and a denominator.

    Without ``SOLVER.MAX_ITER_ESTIMATES`` both are integers, so that floor division is exact. With
    them the fraction is piecewise linear, and a new estimate changes no earlier iteration's.

    Args:
        cfg: its ``SOLVER`` keys define the schedule.
        iteration: the number of completed iterations.
    """
    estimates = _get_estimates(cfg)
    if not estimates:
        return iteration, cfg.SOLVER.MAX_ITER
    remaining_fraction = 1.0
    segment_ends = [start for start, _ in estimates[1:]] + [cfg.SOLVER.MAX_ITER]
    for (start, estimate), end in zip(estimates, segment_ends, strict=True):
        if iteration > start:
            remaining_fraction *= (estimate - min(iteration, end)) / (estimate - start)
    return 1 - remaining_fraction, 1


def _get_estimates(cfg: CfgNode) -> list[list[int]]:
    """Empty if ``SOLVER.MAX_ITER`` was changed afterwards, which asks for a new schedule."""
    estimates = cfg.SOLVER.MAX_ITER_ESTIMATES
    return estimates if estimates and estimates[-1][1] == cfg.SOLVER.MAX_ITER else []
