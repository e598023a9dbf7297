"""`afa_d2.train` and `distill`. Bad input raises `afa_d2.UserError`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..engine.plan import Plan, make_plan
from ..engine.trainer import Trainer
from ..inference.predictor import Predictor
from ..utils.option_checks import check_minutes, check_overrides
from .inference import PathOrName, load


def train(
    data: PathOrName,
    output: PathOrName,
    *,
    minutes: float | None = None,
    opts: Sequence[Any] = (),
    config_file: PathOrName | None = None,
    resume: bool = False,
    overwrite: bool = False,
) -> Predictor:
    """Train on labeled images, and return the model with the best validation score.

    Args:
        data: the dataset directory.
        output: the run's output directory.
        minutes: the time budget. Default: 10 or, with a ``config_file``, that file's schedule.
        opts: alternating config keys and values, such as ``["SOLVER.MAX_ITER", 500]``.
        config_file: replaces auto-configuration.
        resume: continue the run in ``output``, if there is one.
        overwrite: replace it.
    """
    check_overrides("train", opts)
    check_minutes(minutes, opts, resume)
    opts = ["DATASETS.FOLDER", data, "OUTPUT_DIR", output, *opts]
    plan = make_plan(Path(config_file) if config_file else None, opts, minutes, resume=resume)
    return _run_training(plan, resume, overwrite)


def distill(
    teacher: PathOrName,
    data: PathOrName,
    output: PathOrName,
    *,
    size: str = "small",
    unlabelled: PathOrName = "",
    minutes: float | None = None,
    opts: Sequence[Any] = (),
    resume: bool = False,
    overwrite: bool = False,
) -> Predictor:
    """`train` a real-time student, with knowledge distillation.

    Args:
        teacher: a checkpoint, or a run's output directory.
        size: small or large.
        unlabelled: a directory of images and videos, which the teacher labels.
        data, output, minutes, opts, resume, overwrite: as for `train`.
    """
    check_overrides("distill", opts)
    check_minutes(minutes, opts, resume)
    opts = ["DISTILL.UNLABELLED", unlabelled, *opts] if unlabelled else opts
    opts = ["DATASETS.FOLDER", data, "OUTPUT_DIR", output, "DISTILL.TEACHER", teacher, *opts]
    plan = make_plan(None, opts, minutes, resume=resume, student_size=size)
    return _run_training(plan, resume, overwrite)


def _run_training(plan: Plan, resume: bool, overwrite: bool) -> Predictor:
    trainer = Trainer(plan, overwrite)
    trainer.resume_or_load(resume)
    trainer.train()
    return load(plan.cfg.OUTPUT_DIR, ["MODEL.DEVICE", plan.cfg.MODEL.DEVICE])
