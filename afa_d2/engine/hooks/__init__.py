"""The trainer's built-in hooks. Each reads a `TrainingState`."""

from .base import LateHook
from .checkpointing import CheckpointHook, PreciseBN
from .evaluation import EvalHook, SubsetEvalHook
from .progress import PeriodicWriter, ProgressHook, build_default_writers
from .reporting import ReportHook
from .time_budget import TimeBudgetHook

__all__ = [
    "CheckpointHook",
    "EvalHook",
    "LateHook",
    "PeriodicWriter",
    "PreciseBN",
    "ProgressHook",
    "ReportHook",
    "SubsetEvalHook",
    "TimeBudgetHook",
    "build_default_writers",
]
