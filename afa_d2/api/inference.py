"""`afa_d2.load` and `evaluate`. For an exported model, neither imports PyTorch or Detectron2."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from ..data import get_label_space
from ..data.catalog import get_evaluator_type
from ..data.formats.registration import resolve_dataset_name
from ..data.label_space import require_same_classes
from ..inference.backends.onnx import is_exported, load_exported_model
from ..inference.predictor import Predictor
from ..utils.dependencies import require_detectron2
from ..utils.errors import UserError
from ..utils.file_io import OutputDirectory
from ..utils.logger import suppress_library_warnings
from ..utils.option_checks import check_overrides, check_size_overrides, check_split

PathOrName = str | PathLike[str]


def load(
    weights: PathOrName, opts: Sequence[Any] = (), *, config_file: PathOrName | None = None
) -> Predictor:
    """Load a trained model: a checkpoint on the GPU if there is one, an export on the CPU.

    Args:
        weights: a checkpoint, a run's output directory (for its best checkpoint), a name such as
            ``afa://cityscapes/afa_dla102x``, or an ONNX file.
        opts: alternating config keys and values, such as ``["TEST.FLIP", False]``.
        config_file: for weights that carry no config, such as `DefaultTrainer`'s.
    """
    check_overrides("load", opts, has_config_file=bool(config_file))
    if is_exported(weights):
        predictor = _load_exported(weights, opts, config_file)
    else:
        require_detectron2()
        from .checkpoint_loading import load_checkpoint

        predictor = load_checkpoint(str(weights), opts, Path(config_file) if config_file else None)
    check_size_overrides(predictor.cfg, opts)
    return predictor


def _load_exported(
    weights: PathOrName, opts: Sequence[Any], config_file: PathOrName | None
) -> Predictor:
    if config_file:
        raise UserError(f"{weights} is exported, and has its own settings. Give no config file.")
    suppress_library_warnings()
    return load_exported_model(Path(weights).expanduser(), opts)


def evaluate(
    model: Predictor | PathOrName,
    data: PathOrName,
    *,
    split: str = "val",
    output: PathOrName | None = None,
    overwrite: bool = False,
) -> dict[str, float]:
    """Return the metrics: "mIoU", "IoU-<class>" and so on in percent, or a boundary model's "ODS".

    Args:
        model: from `load`, or what that takes.
        data: a dataset directory, or a registered dataset's name.
        split: of a dataset directory.
        output: a directory for ``scores.json`` and the plots. A result of other settings that is
            there moves to ``previous/``.
        overwrite: replace files that this function did not write.
    """
    from ..evaluation import build_evaluator  # slow to import, and prediction does without
    from ..evaluation.loop import evaluate_dataset
    from ..evaluation.provenance import describe_evaluation, save_results

    predictor = model if isinstance(model, Predictor) else load(model)
    check_split(data, None if split == "val" else split)
    name = resolve_dataset_name(data, split)
    require_same_classes(predictor.label_space.names, get_label_space(name).names, "The model")
    has_offsets = get_evaluator_type(name) == "afa_cityscapes"
    evaluator = build_evaluator(name, segfix=predictor.cfg.TEST.SEGFIX and has_offsets)
    if evaluator.task != predictor.task:
        raise UserError(
            f"{data} needs a model with MODEL.TASK {evaluator.task}, got {predictor.task}."
        )
    if output is None:
        return evaluate_dataset(predictor, name, evaluator)
    outputs = OutputDirectory(Path(output).expanduser(), "score", overwrite=overwrite)
    with save_results(evaluator, outputs, describe_evaluation(predictor, evaluator)):
        return evaluate_dataset(predictor, name, evaluator)
