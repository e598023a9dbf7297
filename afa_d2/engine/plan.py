"""From a command's arguments to a run's config and time budget."""

import time
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from ..autoconfig.planner import (
    HYBRID_RECIPE,
    STUDENT_RECIPE,
    STUDENT_RESOLUTIONS,
    configure_for_dataset,
)
from ..checkpoint.format import Checkpoint
from ..config.io import AddKeys, load_config, parse_config
from ..utils.errors import UserError
from .config_loading import (
    RESOLUTION_KEYS,
    build_editable_config,
    get_config,
    read_described_checkpoint,
)
from .detectron2_setup import initialize_detectron2
from .run_directory import RunDirectory

DEFAULT_MINUTES = 10
_MAX_MINUTES = 60 * 24 * 365


@dataclass
class Plan:
    """What `Trainer` is given.

    Attributes:
        cfg: may still be edited.
        rationale: a sentence for each choice of auto-configuration.
        minutes: the time budget of a new run, or None if ``SOLVER.MAX_ITER`` sets its length.
        start_time: when the command started, by `time.time`. None means when training starts.
        explicit_keys: those that the user has set, which nothing changes.
    """

    cfg: CfgNode
    rationale: Sequence[str] = ()
    minutes: float | None = None
    start_time: float | None = None
    explicit_keys: Sequence[str] = ()


def plan_of(args: Namespace, add_keys: AddKeys | None = None) -> Plan:
    """Call `make_plan` for a command line.

    Args:
        args: from `afa_d2.cli.parse_train_arguments`.
        add_keys: adds the user's keys to the defaults.
    """
    return make_plan(
        args.config_file,
        args.opts,
        args.minutes,
        resume=args.resume,
        eval_only=args.eval_only,
        add_keys=add_keys,
        start_time=args.start_time,
        student_size=getattr(args, "size", "small"),
    )


def make_plan(
    config_file: str | Path | None,
    opts: Sequence[Any] = (),
    minutes: float | None = None,
    *,
    resume: bool = False,
    eval_only: bool = False,
    add_keys: AddKeys | None = None,
    start_time: float | None = None,
    student_size: str = "small",
) -> Plan:
    """Load or auto-configure a run's config. Every rank calls this.

    Args:
        config_file: None selects the settings for ``DATASETS.FOLDER``, which ``opts`` names.
        opts: alternating keys and values.
        minutes: the time budget. Without a config file it defaults to `DEFAULT_MINUTES`.
            ``SOLVER.MAX_ITER`` in ``opts`` replaces it.
        resume, eval_only: use the checkpoint's config instead of auto-configuring again.
        add_keys: adds the user's keys to the defaults.
        start_time: when the budget began, by `time.time`. Default: now.
        student_size: small or large, if ``opts`` name a ``DISTILL.TEACHER``.
    """
    start_time = start_time or time.time()
    explicit_keys = opts[::2]
    if minutes is not None and not 0 < minutes <= _MAX_MINUTES:
        raise UserError(f"minutes must be a positive number up to {_MAX_MINUTES}, got {minutes}.")
    if student_size not in STUDENT_RESOLUTIONS:
        raise UserError(f"size must be {' or '.join(STUDENT_RESOLUTIONS)}, got {student_size!r}.")
    if config_file and minutes is None:
        cfg = get_config(config_file, opts, add_keys)
        return Plan(cfg, start_time=start_time, explicit_keys=explicit_keys)

    initialize_detectron2()
    is_distillation = "DISTILL.TEACHER" in explicit_keys
    recipe = STUDENT_RECIPE.format(student_size) if is_distillation else HYBRID_RECIPE
    settings = load_config(config_file or recipe, opts, add_keys)

    def restore_plan(checkpoint: Checkpoint) -> Plan:
        cfg = parse_config(checkpoint.content["config"], opts, add_keys)
        cfg.OUTPUT_DIR = settings.OUTPUT_DIR
        cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES = 0  # counted again
        cfg = build_editable_config(cfg, explicit_keys)
        return Plan(cfg, checkpoint.content.get("plan", ()), None, start_time, explicit_keys)

    def load_recipe(name: str) -> CfgNode:
        cfg = load_config(name, opts, add_keys)
        return build_editable_config(cfg, [*explicit_keys, *RESOLUTION_KEYS])

    directory = RunDirectory(settings.OUTPUT_DIR, overwrite=True)
    if resume and (latest := directory.read_latest_checkpoint(quiet=True)):
        return restore_plan(latest)
    weights = read_described_checkpoint(settings)
    if eval_only and weights and not config_file:
        return restore_plan(weights)
    minutes = None if "SOLVER.MAX_ITER" in explicit_keys else minutes or DEFAULT_MINUTES
    rationale: list[str] = []
    if config_file or eval_only:
        cfg = build_editable_config(settings, explicit_keys)
    else:
        cfg, rationale = configure_for_dataset(
            settings, explicit_keys, load_recipe, weights, student_size, minutes
        )
    return Plan(cfg, rationale, minutes, start_time, explicit_keys)
