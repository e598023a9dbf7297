"""The state of a run, which the trainer shares with its built-in hooks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from detectron2.config import CfgNode
from torch import nn

from ..autoconfig.time_budget import EvaluationSeconds, count_subset_evaluations
from ..checkpoint.format import save_checkpoint
from ..config.io import dump_config
from ..data import LabelSpace
from ..data.build import Batch
from ..data.validation import DatasetReport
from ..evaluation.evaluator import Metrics
from ..solver.lr_scheduler import compute_schedule_position
from .run_directory import RunDirectory
from .signals import StopRequest
from .train_step import TrainStep


@dataclass(kw_only=True)
class TrainingState:
    """
    Attributes:
        cfg: frozen. A time budget replaces it with each new estimate of ``SOLVER.MAX_ITER``.
        max_iter: the trainer's, which is ``SOLVER.MAX_ITER`` unless it was set before training.
        run_id: the same in all checkpoints of a run. None in those of format 1.
        rationale: a sentence for each choice of auto-configuration.
        dataset_digests: each dataset's image count and content digest, by display name.
        evaluators: those of the latest validation, by dataset name.
        resumed_path: the checkpoint that the run was resumed from, or empty.
        batches: yields each iteration's micro-batches, during training.
        is_stopping: whether any rank has received a stop signal.
        results: the metrics of the latest validation, by display name. Empty except on rank 0.
        metric_text: the latest primary metric, for the progress bar.
        total_evaluation_seconds: the time that this process has spent in evaluation.
    """

    cfg: CfgNode
    max_iter: int
    model: nn.Module
    train_step: TrainStep
    label_space: LabelSpace
    directory: RunDirectory
    run_id: str | None
    rationale: list[str]
    dataset_report: DatasetReport
    dataset_digests: dict[str, tuple[int, str]]
    evaluators: dict[str, Any]
    resumed_path: str
    batches: Iterator[Sequence[Batch]] = field(init=False)
    stop_request: StopRequest = field(default_factory=StopRequest)
    is_stopping: bool = False
    results: dict[str, Metrics] = field(default_factory=dict)
    metric_text: str = ""
    evaluation_seconds: EvaluationSeconds = field(default_factory=EvaluationSeconds)
    total_evaluation_seconds: float = 0.0

    @property
    def iteration(self) -> int:
        """The number of completed iterations."""
        return self.train_step.iteration

    @property
    def progress(self) -> float:
        position, length = compute_schedule_position(self.cfg, self.iteration)
        return position / length

    @property
    def is_complete(self) -> bool:
        return self.iteration >= self.max_iter

    @property
    def is_validation_due(self) -> bool:
        return self.is_due(self.cfg.TEST.EVAL_PERIOD)

    @property
    def is_subset_evaluation_due(self) -> bool:
        if not (self.cfg.TEST.SPOT_WINDOWS and self.iteration):
            return False
        previous_count = count_subset_evaluations(self.cfg, self.iteration - 1)
        return count_subset_evaluations(self.cfg, self.iteration) > previous_count

    @property
    def primary_evaluator(self) -> tuple[str, Any]:
        """The name and the evaluator of ``DATASETS.TEST[0]``, or an empty name and None."""
        return next(iter(self.evaluators.items()), ("", None))

    @property
    def primary_metric(self) -> str:
        return getattr(self.primary_evaluator[1], "primary_metric", "mIoU")

    def is_due(self, period: int) -> bool:
        """Return True after every ``period`` iterations (never if 0), and after the last."""
        is_periodic = period > 0 and self.iteration > 0 and self.iteration % period == 0
        return is_periodic or self.is_complete

    def save_checkpoint(self, name: str, **extras: Any) -> None:
        """Write the weights and the run's metadata. Only rank 0 calls this.

        Args:
            name: the file name.
            extras: further entries of the checkpoint.
        """
        metadata = {"run": self.run_id, "data": self.dataset_digests, "plan": self.rationale}
        save_checkpoint(
            self.directory, name, self.model, self.cfg, self.label_space, **metadata, **extras
        )

    def save_settings(self) -> None:
        """Write ``config.yaml`` and ``plan.txt``. Only rank 0 calls this."""
        self.directory.save_config(dump_config(self.cfg))
        self.directory.save_text("plan", "".join(f"{line}\n" for line in self.rationale))
