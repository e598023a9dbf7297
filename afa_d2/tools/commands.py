"""One function for each subcommand, from parsed arguments to library calls.

Each imports what it needs, so that predict and score load PyTorch only for a checkpoint.
"""

import json
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..engine.signals import (
    exit_with_signal,
    exit_without_unwinding,
    handle_stop_signals,
    run_with_error_handling,
)
from ..utils.dependencies import require_detectron2
from ..utils.errors import UserError
from ..utils.file_io import OutputDirectory, reserve_output_file
from ..utils.logger import configure_logging, suppress_library_warnings
from ..utils.option_checks import check_split, reject_option

if TYPE_CHECKING:
    from ..inference.predictor import Predictor


def run_command(args: Namespace) -> None:
    suppress_library_warnings()
    with configure_logging(), handle_stop_signals(exit_without_unwinding):
        run_with_error_handling(_dispatch_command, args)


def _dispatch_command(args: Namespace) -> None:
    if args.command not in ("predict", "score"):
        require_detectron2()
        from ..engine.detectron2_setup import initialize_detectron2

        initialize_detectron2()
    _COMMANDS[args.command](args)


def _launch_training(args: Namespace) -> None:
    from ..engine import trainer  # noqa: F401 - imported before a signal can raise an exception
    from ..engine.launcher import launch

    with handle_stop_signals(exit_with_signal):  # to close child processes and the log
        launch(_train, args)


def _train(args: Namespace) -> None:
    from ..engine.plan import plan_of
    from ..engine.trainer import Trainer

    plan = plan_of(args)
    if args.eval_only:
        Trainer.evaluate(plan.cfg, args.resume, args.overwrite)
        return
    trainer = Trainer(plan, args.overwrite)
    trainer.resume_or_load(args.resume)
    trainer.train()


def _compare(args: Namespace) -> None:
    from .compare import compare_configs

    with handle_stop_signals(exit_with_signal):  # to close child processes
        compare_configs(args.configs, args.seeds, args.output, args.opts, args.jobs, args.overwrite)


def _convert(args: Namespace) -> None:
    from ..checkpoint.convert import convert_checkpoint
    from ..engine.config_loading import get_config

    cfg = get_config(args.config_file, args.opts)
    convert_checkpoint(args.source, args.target, cfg, args.overwrite)
    print(f"Wrote {args.target}.")


def _check_data(args: Namespace) -> None:
    from ..autoconfig.planner import HYBRID_RECIPE
    from ..engine.config_loading import get_config
    from .check_data import check_data

    write_json = _reserve_json_output(args)
    report = check_data(get_config(args.config_file or HYBRID_RECIPE, args.opts), args.overwrite)
    write_json(json.dumps(report, indent=2) + "\n")


def _export(args: Namespace) -> None:
    from ..api.export import export

    predictor = _load_predictor(args)
    flip = args.flip or ("TEST.FLIP" in args.opts[::2] and predictor.cfg.TEST.FLIP)
    export(
        predictor,
        args.output,
        batch=args.batch,
        size=args.size,
        labels=args.labels,
        flip=flip,
        int8=args.int8,
        overwrite=args.overwrite,
    )


def _benchmark(args: Namespace) -> None:
    from ..engine.config_loading import get_config
    from ..evaluation.evaluator import serialize_metrics
    from .benchmark import measure_cost

    write_json = _reserve_json_output(args)
    cfg = get_config(args.config_file, args.opts)
    cost = measure_cost(cfg, args.size or cfg.INPUT.CROP.SIZE, args.repeats, args.train)
    write_json(serialize_metrics(cost))


def _predict(args: Namespace) -> None:
    from ..api.inference import load
    from ..inference.batch_job import predict_files
    from ..inference.predictor import Predictor
    from ..inference.writers import PredictionWriter

    predictor = _load_predictor(args)
    member_directory = None
    if args.partner:
        member = load(args.partner[0], args.opts)
        member_directory = Path(args.partner[1])
        predictor = Predictor(predictor.cfg, predictor.model, predictor.label_space, member)
    writer = PredictionWriter(
        predictor, args.confidence, args.attention, args.boundaries, args.threshold, args.mat
    )
    failures = predict_files(
        writer,
        args.inputs,
        args.output,
        member_directory,
        args.overwrite,
        args.also,
        args.simplify or 0,
    )
    if failures:
        raise UserError("\n".join(["These inputs failed:", *failures]))


def _score(args: Namespace) -> None:
    from ..api.inference import evaluate
    from ..data import get_label_space
    from ..data.catalog import get_evaluator_type
    from ..data.formats.registration import resolve_dataset_name
    from ..data.readers.boundaries import BOUNDARY
    from ..evaluation.evaluator import serialize_metrics
    from ..evaluation.offline import evaluate_saved_predictions

    check_split(args.dataset, args.split)
    write_json = _reserve_json_output(args)
    name = resolve_dataset_name(args.dataset, args.split or "val")
    is_boundary = get_label_space(name) == BOUNDARY
    if args.no_nms and not is_boundary:
        reject_option("--no-nms", f"{args.dataset} is no boundary dataset")
    output = args.output
    if args.json and not output and is_boundary:
        output = args.json.with_name(f"{args.json.stem}_files")  # for the benchmark's own tables
    if args.weights:
        predictor = _load_predictor(args)
        if "TEST.SEGFIX" in args.opts[::2] and get_evaluator_type(name) != "afa_cityscapes":
            reject_option("TEST.SEGFIX", f"{args.dataset} is not Cityscapes")
        metrics = evaluate(predictor, name, output=output, overwrite=args.overwrite)
    else:
        outputs = output and OutputDirectory(output, "score", overwrite=args.overwrite)
        metrics = evaluate_saved_predictions(name, args.predictions, outputs, nms=not args.no_nms)
    write_json(serialize_metrics(metrics))


def _load_predictor(args: Namespace) -> "Predictor":
    from ..api.inference import load

    return load(args.weights, args.opts, config_file=args.config_file)


def _reserve_json_output(args: Namespace) -> Callable[[str], None]:
    """Check now that ``--json`` is writable, and return the function that writes it."""
    if not args.json:
        return lambda _: None
    directory = reserve_output_file(args.json, args.command, args.overwrite)
    return partial(directory.write, args.json.name)


_COMMANDS: dict[str, Callable[[Namespace], None]] = {
    "train": _launch_training,
    "distill": _launch_training,
    "compare": _compare,
    "predict": _predict,
    "convert": _convert,
    "score": _score,
    "check-data": _check_data,
    "export": _export,
    "benchmark": _benchmark,
}
