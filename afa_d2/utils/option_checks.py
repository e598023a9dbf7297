"""Rejecting command-line options and config overrides that would have no effect."""

import os
from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from .errors import UserError

_MAX_SIMPLIFICATION = 100  # pixels
# Key prefixes, each with the reason why a command does not read them.
_TRAINING_KEYS = dict.fromkeys(
    (
        *("SOLVER.", "DATALOADER.", "DISTILL.", "SEED", "VIS_PERIOD", "CUDNN_BENCHMARK"),
        *("INPUT.CROP.", "INPUT.SCALE_", "INPUT.ROTATION", "INPUT.RANDOM_FLIP"),
        *("INPUT.COLOR_JITTER", "INPUT.HUE_JITTER", "INPUT.MIN_SIZE_TRAIN", "INPUT.MAX_SIZE_TRAIN"),
        *("TEST.EVAL_PERIOD", "TEST.PERIODIC_SCALES", "TEST.SPOT_WINDOWS", "TEST.MOST_IMAGES"),
        *("TEST.PRECISE_BN.", "TEST.EXPECTED_RESULTS", "MODEL.ACTIVATION_CHECKPOINTING"),
        *("MODEL.BACKBONE.TRUNK_FILE", "MODEL.BACKBONE.DETAIL_TRUNK_FILE"),
        *("MODEL.NECK.DROPOUT", "MODEL.SEM_SEG_HEAD.DROPOUT", "MODEL.SEM_SEG_HEAD.LOSS_WEIGHT"),
    ),
    "only training reads it",
)
_PARTNER_KEYS = {"TEST.PARTNER_": "only --eval-only reads it; predict has --partner"}
_SEGFIX_KEYS = {"TEST.SEGFIX": "only the scoring of Cityscapes reads it"}
_INFERENCE_KEYS = {
    **_TRAINING_KEYS,
    **_PARTNER_KEYS,
    "MODEL.WEIGHTS": "the weights are a separate argument",
    "OUTPUT_DIR": "the output path is a separate argument",
}
_TRAINING_OVERRIDES = {*_TRAINING_KEYS, "MODEL.WEIGHTS", "OUTPUT_DIR"}
# With a config file, these describe the classes and the heads of weights that carry no config.
_CHECKPOINT_KEYS = dict.fromkeys(
    ("DATASETS.", "MODEL.LOSS.", "MODEL.ARCHITECTURE_FROM_WEIGHTS"),
    "the checkpoint defines the classes and the heads",
)
_UNUSED_KEYS: dict[str, Mapping[str, str]] = {
    "load": _INFERENCE_KEYS,
    "score": _INFERENCE_KEYS,
    "predict": _INFERENCE_KEYS | _SEGFIX_KEYS,
    "export": {
        **_INFERENCE_KEYS,
        "MODEL.COMPILE": "the exported graph is not compiled by PyTorch",
        "MODEL.PRECISION": "the graph is exported in float32; give it when loading the export",
    },
    "train": _PARTNER_KEYS,
    "distill": _PARTNER_KEYS,
    "compare": {
        **_PARTNER_KEYS,
        "SEED": "each run's seed comes from --seeds",
        "OUTPUT_DIR": "each run's directory is under --output",
    },
    "convert": {"MODEL.WEIGHTS": "the weights are a separate argument"},
    "benchmark": {
        **_PARTNER_KEYS,
        **_SEGFIX_KEYS,
        "OUTPUT_DIR": "its only output file is --json",
        "DATALOADER.": "it runs on random tensors, without a data loader",
        **dict.fromkeys(
            ("TEST.TILE_SIZE", "INPUT.MIN_SIZE_TEST", "INPUT.MAX_SIZE_TEST"),
            "it runs the model on one whole image of --size",
        ),
    },
}
_LOADING_COMMANDS = ("load", "score", "predict", "export")
# Exceptions to the prefixes above. DATASETS.TRAIN defines the preprocessing of volumes, and an
# export stores the keys that predict and score read.
_READ_KEYS = {
    "load": ("DATALOADER.NUM_WORKERS", "DATASETS.TRAIN"),
    "score": ("DATALOADER.NUM_WORKERS",),
    "predict": ("DATASETS.TRAIN",),
    "export": ("DATALOADER.NUM_WORKERS", "DATASETS.TRAIN"),
}


def reject_option(option: str, reason: str) -> NoReturn:
    raise UserError(f"{option} would have no effect: {reason}. Remove it.")


def check_overrides(command: str, opts: Sequence[Any], has_config_file: bool = False) -> None:
    """Raise `UserError` for the first key that ``command`` does not read.

    Args:
        command: a subcommand of ``afa-d2``, or "load" for `afa_d2.load`.
        opts: config keys and values in turn.
        has_config_file: whether a config file replaces the checkpoint's config.
    """
    unused_keys = dict(_UNUSED_KEYS.get(command, {}))
    if command in _LOADING_COMMANDS and has_config_file:
        # The training's own overrides are repeated, to rebuild its config.
        unused_keys = {k: x for k, x in unused_keys.items() if k not in _TRAINING_OVERRIDES}
    elif command in _LOADING_COMMANDS:
        unused_keys |= _CHECKPOINT_KEYS
    for key in map(str, opts[::2]):
        if key.startswith(_READ_KEYS.get(command, ())):
            continue
        for prefix, reason in unused_keys.items():
            if key.startswith(prefix):
                reject_option(f"{key} in {command}", reason)


def check_size_overrides(cfg: Any, opts: Sequence[Any]) -> None:
    """Raise `UserError` if ``opts`` set a tile size and ``cfg`` resizes images instead."""
    keys, min_size = opts[::2], cfg.INPUT.MIN_SIZE_TEST
    if "TEST.TILE_SIZE" in keys and cfg.TEST.TILE_SIZE and min_size:
        reason = f"INPUT.MIN_SIZE_TEST is {min_size}, and only with 0 are images tiled"
        reject_option("TEST.TILE_SIZE", reason)


def check_minutes(minutes: float | None, opts: Sequence[Any], resume: bool) -> None:
    """Raise `UserError` if a new run is given both ``minutes`` and ``SOLVER.MAX_ITER``."""
    # A run is extended by its own command line, with --resume and a higher SOLVER.MAX_ITER.
    if minutes is not None and "SOLVER.MAX_ITER" in opts[::2] and not resume:
        reject_option("--minutes", "SOLVER.MAX_ITER sets the length of the run")


def check_split(data: str | os.PathLike[str], split: str | None) -> None:
    """Raise `UserError` if ``split`` is given and ``data`` is no directory."""
    if split is not None and not os.path.exists(os.path.expanduser(data)):
        reason = f"{data} is no directory, and a registered dataset's name includes its split"
        reject_option(f"--split {split}", reason)


def check_arguments(args: Namespace, opts: Sequence[str]) -> None:
    """The checks that need neither the model nor the data.

    Args:
        args: as parsed, with None for ``--size`` if it was not given.
        opts: the KEY VALUE pairs of the command line.
    """
    overrides = dict(zip(opts[::2], opts[1::2], strict=False))
    if not getattr(args, "eval_only", False):
        check_overrides(args.command, opts, bool(getattr(args, "config_file", None)))
    if args.command in ("train", "distill", "check-data"):
        _check_shadowed("DATA", args.data, "DATASETS.FOLDER", overrides)
        _check_shadowed("--output", args.output, "OUTPUT_DIR", overrides)
    if args.command in ("train", "distill"):
        check_minutes(args.minutes, opts, args.resume)
        _check_training_arguments(args, overrides)
        _check_launch_arguments(args)
    if args.command == "predict" and args.simplify is not None:
        if "labelme" not in args.also:
            reject_option("--simplify", "it applies to --also labelme")
        if not 0 <= args.simplify <= _MAX_SIMPLIFICATION:
            raise UserError(
                f"--simplify must be in [0, {_MAX_SIMPLIFICATION}], got {args.simplify}."
            )
    if args.command == "score":
        _check_score_arguments(args, opts)
    if args.command == "benchmark" and args.overwrite and not args.json:
        reject_option("--overwrite", "without --json no file is written")
    if args.command == "export" and args.flip and "TEST.FLIP" in overrides:
        reject_option("TEST.FLIP", "--flip sets it")


def _check_shadowed(option: str, value: object, key: str, overrides: Mapping[str, str]) -> None:
    if value and key in overrides:
        reject_option(f"{option} {value}", f"{key} {overrides[key]} overrides it")


def _check_training_arguments(args: Namespace, overrides: Mapping[str, str]) -> None:
    if args.minutes is not None and args.eval_only:
        reject_option("--minutes", "--eval-only does not train")
    if args.command == "distill":
        _check_shadowed("--weights", args.weights, "DISTILL.TEACHER", overrides)
        _check_shadowed("--unlabelled", args.unlabelled, "DISTILL.UNLABELLED", overrides)
        if args.size and args.config_file:
            reject_option("--size", "--config-file defines the student")


def _check_launch_arguments(args: Namespace) -> None:
    given = {
        "--num-gpus": args.num_gpus != 1,
        "--num-machines": args.num_machines != 1,
        "--machine-rank": args.machine_rank != 0,
        "--dist-url": args.dist_url != "auto",
    }
    if "TORCHELASTIC_RUN_ID" in os.environ:
        for option in filter(given.get, given):
            reject_option(option, "torchrun starts and connects the processes")
    if given["--machine-rank"] and not given["--num-machines"]:
        reject_option("--machine-rank", "--num-machines is 1")
    is_distributed = args.num_gpus * args.num_machines > 1 or "SLURM_PROCID" in os.environ
    if given["--dist-url"] and not is_distributed:
        reject_option("--dist-url", "--num-gpus and --num-machines are 1")


def _check_score_arguments(args: Namespace, opts: Sequence[str]) -> None:
    if args.overwrite and not (args.output or args.json):
        reject_option("--overwrite", "without --output or --json no file is written")
    if args.weights and args.no_nms:
        reject_option("--no-nms", "it is for saved --predictions, and a model's maps are not thin")
    if args.predictions and (args.config_file or opts):
        option = "--config-file" if args.config_file else opts[0]
        reject_option(option, "saved predictions are scored as they are, without a model")
