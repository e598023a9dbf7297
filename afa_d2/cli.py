"""The arguments of ``afa-d2`` and ``train_net.py``. Nothing heavy is imported to parse them."""

import argparse
import os
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from . import __version__
from .utils.errors import UserError
from .utils.option_checks import check_arguments

_CONFIG_KEY = re.compile(
    r"[A-Z][A-Z0-9_]*(\.[A-Z0-9_]+)+|OUTPUT_DIR|SEED|CUDNN_BENCHMARK|VIS_PERIOD"
)
_WEIGHTS_HELP = "a checkpoint, an afa:// name or an exported ONNX file"
_DATASET_COMMANDS = ("train", "distill", "check-data")
_OVERRIDES_HELP = "Config keys are overridden by KEY VALUE pairs, such as TEST.SCALES '[0.5, 1.0]'."


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(sys.argv[1:] if argv is None else argv)
    from .tools import commands

    commands.run_command(args)


def parse_train_arguments() -> argparse.Namespace:
    """Parse the arguments of ``train_net.py``, which are those of ``afa-d2 train``."""
    return parse_arguments(["train", *sys.argv[1:]])


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    words, opts = _split_overrides(argv)
    parser = _build_parser()
    args = parser.parse_args(words)
    try:
        check_arguments(args, opts)
    except UserError as error:
        sys.exit(f"error: {error}")
    if args.command == "distill":
        args.size = args.size or "small"
        more = ["DISTILL.UNLABELLED", args.unlabelled] if args.unlabelled else []
        opts[:0] = ["DISTILL.TEACHER", args.weights, *more]
    if args.command in _DATASET_COMMANDS:
        if not (args.data or args.config_file):
            parser.error("give a directory of labeled images, or --config-file")
        for key, value in (("OUTPUT_DIR", args.output), ("DATASETS.FOLDER", args.data)):
            opts[:0] = [key, value] if value else []
    args.opts = opts
    args.start_time = time.time()
    return args


def _expand_path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _split_overrides(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Take out the KEY VALUE pairs, which argparse could not tell from input files."""
    words: list[str] = []
    opts: list[str] = []
    for word in argv:
        is_value = len(opts) % 2
        (opts if is_value or _is_key(word) else words).append(word)
    return words, opts


def _is_key(word: str) -> bool:
    return bool(_CONFIG_KEY.fullmatch(word)) and not os.path.exists(word)  # TEST.JPG may be a file


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="afa-d2", description="Segmentation and boundaries by Attentive Feature Aggregation."
    )
    parser.add_argument("--version", action="version", version=f"afa-d2 {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str, config: bool = False) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, epilog=_OVERRIDES_HELP)
        sub.add_argument("--overwrite", action="store_true", help="also replace other tools' files")
        if name != "compare":
            summary = "a path or a packaged name"
            sub.add_argument("--config-file", required=config, help=summary)
        if name in _DATASET_COMMANDS:
            sub.add_argument(
                "data",
                nargs="?",
                type=_expand_path,
                metavar="DATA",
                help="a directory or a manifest",
            )
            sub.add_argument(
                "--output", type=_expand_path, metavar="DIR", help="the same as OUTPUT_DIR"
            )
        return sub

    train = add_command("train", "Train or evaluate a model.")
    train.add_argument("--eval-only", action="store_true", help="score MODEL.WEIGHTS")
    distill = add_command("distill", "Distill a trained model into a small, fast one.")
    distill.add_argument("--weights", required=True, help="the teacher's checkpoint")
    distill.add_argument(
        "--unlabelled", default="", metavar="DIR", help="images and videos for it to label"
    )
    distill.add_argument("--size", choices=["small", "large"], help="default: small")
    distill.set_defaults(eval_only=False)
    for run in (train, distill):
        run.add_argument(
            "--minutes", type=float, metavar="N", help="the time budget; default for DATA: 10"
        )
        run.add_argument("--resume", action="store_true", help="continue the run in OUTPUT_DIR")
        run.add_argument("--num-gpus", type=int, default=1, help="processes on each machine")
        run.add_argument("--num-machines", type=int, default=1)
        run.add_argument("--machine-rank", type=int, default=0, help="this machine's, from 0")
        run.add_argument("--dist-url", default="auto", help="tcp://HOST:PORT of machine 0")

    compare = add_command("compare", "Train several configs over several seeds, and print a table.")
    compare.add_argument("configs", nargs="+", metavar="CONFIG", help="paths or packaged names")
    compare.add_argument("--output", required=True, type=_expand_path, metavar="DIR")
    compare.add_argument(
        "--seeds", type=int, nargs="+", default=[1], help="how many: for all configs, or for each"
    )
    compare.add_argument("--jobs", type=int, default=1, help="runs at a time")

    predict = add_command("predict", "Write masks and overlays for images, videos and volumes.")
    predict.add_argument("inputs", nargs="+", type=_expand_path, metavar="INPUT")
    predict.add_argument("--weights", required=True, help=_WEIGHTS_HELP)
    predict.add_argument("--output", required=True, type=_expand_path, metavar="DIR")
    predict.add_argument("--confidence", action="store_true", help="also write confidence maps")
    predict.add_argument("--attention", action="store_true", help="also draw the attention maps")
    predict.add_argument(
        "--also",
        action="append",
        default=[],
        choices=["own", "labelme", "coco", "geojson"],
        help="also write this, for correcting: the dataset's own mask values, or outlines",
    )
    predict.add_argument(
        "--simplify", type=float, metavar="PIXELS", help="simplify the outlines of --also labelme"
    )
    edges = predict.add_argument_group("for boundary models")
    edges.add_argument("--boundaries", choices=["soft", "thin", "binary"], help="default: soft")
    edges.add_argument("--threshold", type=float, help="of --boundaries binary; default: 0.5")
    edges.add_argument("--mat", action="store_true", help="also write .mat files for MATLAB")
    edges.add_argument(
        "--partner",
        nargs=2,
        metavar=("WEIGHTS", "DIR"),
        help="average with a second model on the images of the same names in DIR, such as HHA",
    )

    convert = add_command("convert", "Convert a checkpoint of the AFA authors.", config=True)
    convert.add_argument("source", type=_expand_path, metavar="AUTHORS.ckpt")
    convert.add_argument("target", type=_expand_path, metavar="OUT.pth")

    score = add_command("score", "Score saved predictions, or a model.")
    score.add_argument(
        "--dataset", required=True, help="such as afa_cityscapes_val, or a directory"
    )
    score.add_argument(
        "--split", choices=["train", "val", "test"], help="of a directory; default: val"
    )
    scored = score.add_mutually_exclusive_group(required=True)
    scored.add_argument("--predictions", type=_expand_path, metavar="DIR")
    scored.add_argument("--weights", help=_WEIGHTS_HELP)
    score.add_argument("--no-nms", action="store_true", help="the boundary maps are thin already")
    score.add_argument(
        "--output", type=_expand_path, metavar="DIR", help="write tables and charts here"
    )
    score.add_argument(
        "--json", type=_expand_path, metavar="OUT", help="write the unrounded scores here"
    )

    check = add_command("check-data", "Check the datasets, and draw their classes and samples.")
    check.add_argument("--json", type=_expand_path, metavar="OUT", help="write the findings here")

    export = add_command(
        "export", "Export a checkpoint to ONNX or torch.export, and check the result."
    )
    export.add_argument("--weights", required=True, help="a checkpoint or an afa:// name")
    export.add_argument(
        "--output", required=True, type=_expand_path, metavar="OUT", help=".onnx or .pt2"
    )
    export.add_argument("--batch", action="store_true", help="take (N, C, H, W) float32")
    export.add_argument(
        "--size", type=int, nargs=2, default=(), metavar=("H", "W"), help="take this one size"
    )
    export.add_argument("--labels", action="store_true", help="give class indices, not logits")
    export.add_argument("--flip", action="store_true", help="average with the flipped image")
    export.add_argument(
        "--int8", type=_expand_path, metavar="DIR", help="quantize to INT8, calibrated on this data"
    )

    benchmark = add_command("benchmark", "Measure a config's size, MACs, speed and memory.", True)
    benchmark.add_argument(
        "--size", type=int, nargs=2, metavar=("H", "W"), help="default: the crop"
    )
    benchmark.add_argument("--repeats", type=int, default=3, help="timed calls after the first")
    benchmark.add_argument("--train", action="store_true", help="measure a training step instead")
    benchmark.add_argument(
        "--json", type=_expand_path, metavar="OUT", help="write the figures here"
    )
    return parser
