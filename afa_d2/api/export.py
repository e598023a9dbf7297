"""`afa_d2.export`: from a trained model to a checked file."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

from ..evaluation.calibration import CalibrationSet
from ..inference.export.graph import ExportGraph, ExportOptions
from ..inference.export.onnx import OnnxExporter
from ..inference.export.quantization import select_quantized_model
from ..inference.export.torch_export import serialize_program
from ..inference.predictor import Predictor
from ..utils.errors import UserError
from ..utils.file_io import reserve_output_file
from .inference import PathOrName, load

logger = logging.getLogger(__name__)


def export(
    model: Predictor | PathOrName,
    path: PathOrName,
    *,
    batch: bool = False,
    size: Sequence[int] = (),
    labels: bool = False,
    flip: bool = False,
    int8: PathOrName | None = None,
    overwrite: bool = False,
) -> Path:
    """Write an ONNX graph or a ``torch.export`` program, after verifying it against ``model``.

    Args:
        model: from `load`, or what that takes.
        path: ends in ``.onnx`` or ``.pt2``.
        batch: take (N, C, H, W) float32, not one (H, W, C) image.
        size: take this one height and width, not any.
        labels: give class indices, not logits.
        flip: average with the prediction for the flipped image, for twice the time.
        int8: a dataset directory, or one of typical images. Convolutions are quantized as far as
            that makes the graph faster on this machine and costs at most 0.5 mIoU.
        overwrite: replace a file that this function did not write.
    """
    path = Path(path).expanduser()
    if (suffix := path.suffix.lower()) not in (".onnx", ".pt2"):
        raise UserError(f"{path} does not end in .onnx or .pt2. Give a name such as model.onnx.")
    if int8 is not None and suffix != ".onnx":
        raise UserError(
            f"INT8 quantization is for ONNX, got {path}. Give a name such as model.onnx."
        )
    outputs = reserve_output_file(path, "export", overwrite)
    predictor = model if isinstance(model, Predictor) else load(model)
    graph = ExportGraph(predictor, ExportOptions(batch, tuple(size), labels, flip))
    calibration = None if int8 is None else CalibrationSet(Path(int8).expanduser(), graph.predictor)
    scales = graph.predictor.cfg.TEST.SCALES
    logger.info("Exporting scales %s, %s flipping.", scales, "with" if flip else "without")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch's, about its own internals
        if suffix == ".pt2":
            content = serialize_program(graph)
        else:
            exporter = OnnxExporter(graph)
            content = exporter.serialize_and_verify()
            if calibration:
                content = select_quantized_model(
                    exporter, calibration.calibration_images, calibration.compute_miou
                )
    outputs.write(path.name, content)
    logger.info("Wrote %s.", path)
    return path
